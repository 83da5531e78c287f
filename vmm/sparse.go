package vmm

import (
	"bytes"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// eachExtent calls visit for each part of a file that is not a hole.
func eachExtent(f *os.File, visit func(start, end int64) error) error {
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			err = visit(start, end)
		}
		if err != nil {
			return err
		}
	}
}

// fill copies a sparse file into one that is all hole. The two must be of one size.
func fill(to, from *os.File) error {
	toInfo, toErr := to.Stat()
	fromInfo, err := from.Stat()
	if err := errors.Join(toErr, err); err != nil {
		return err
	}
	if toInfo.Size() != fromInfo.Size() {
		return errors.New(from.Name() + " is truncated")
	}
	return eachExtent(from, func(start, end int64) error {
		_, err := to.Seek(start, io.SeekStart)
		for n := 0; err == nil && start < end; {
			if n, err = unix.Sendfile(int(to.Fd()), int(from.Fd()), &start, int(end-start)); n == 0 {
				err = io.ErrUnexpectedEOF
			}
		}
		return err
	})
}

// saveSparse writes a copy of a file to disk, with a hole for each page of zeros.
func saveSparse(path string, from *os.File) error {
	info, err := from.Stat()
	if err != nil {
		return err
	}
	to, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	page, zeros := make([]byte, 4096), make([]byte, 4096)
	err = eachExtent(from, func(start, end int64) (err error) {
		for n := 0; err == nil && start < end; start += int64(n) {
			if n, err = from.ReadAt(page[:min(int64(len(page)), end-start)], start); err == nil && !bytes.Equal(page[:n], zeros[:n]) {
				_, err = to.WriteAt(page[:n], start)
			}
		}
		return err
	})
	return errors.Join(err, to.Truncate(info.Size()), to.Sync(), to.Close())
}
