package agent

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// openRegular refuses pipes and devices, which could keep an operation waiting for ever.
func openRegular(name string, flags int) (*os.File, fs.FileInfo, error) {
	f, err := os.OpenFile(name, flags|unix.O_NONBLOCK|unix.O_NOCTTY, 0o666)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	switch {
	case err != nil:
	case info.IsDir():
		err = &fs.PathError{Op: "open", Path: name, Err: unix.EISDIR}
	case !info.Mode().IsRegular():
		err = failure{unix.EINVAL, name + " is not a regular file"}
	default:
		return f, info, nil
	}
	f.Close()
	return nil, nil, err
}

func (f *files) reply(frame *api.Frame) error {
	return f.waiting(func() error { return f.send(frame) })
}

func (f *files) entry(name string, info fs.FileInfo) *api.Entry {
	st := info.Sys().(*syscall.Stat_t)
	e := &api.Entry{
		Path: valid(name), Mode: st.Mode, Size: st.Size, ModifiedUnixNanos: info.ModTime().UnixNano(),
		Owner: nameOf(st.Uid, f.users()), Group: nameOf(st.Gid, f.groups()),
	}
	if info.Mode()&fs.ModeSymlink != 0 {
		target, _ := os.Readlink(name) // It may have just been removed.
		e.LinkTarget = valid(target)
	}
	return e
}

func nameOf(id uint32, accounts [][]string) string {
	number := strconv.FormatUint(uint64(id), 10)
	if i := slices.IndexFunc(accounts, func(fields []string) bool { return fields[2] == number }); i >= 0 {
		return valid(fmt.Sprintf("%.256s", accounts[i][0]))
	}
	return number
}

func (f *files) stat() error {
	info, err := os.Lstat(f.path)
	if err != nil {
		return err
	}
	return f.reply(&api.Frame{Entries: []*api.Entry{f.entry(f.path, info)}})
}

func (f *files) read() error {
	file, info, err := openRegular(f.path, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	if offset := f.GetRead(); offset != 0 {
		if _, err := file.Seek(offset, io.SeekStart); err != nil {
			return err
		}
	}
	err = f.reply(&api.Frame{Entries: []*api.Entry{f.entry(f.path, info)}})
	for buffer := make([]byte, api.FrameData); err == nil; {
		var n int
		if n, err = file.Read(buffer); err == nil {
			err = f.reply(&api.Frame{Data: buffer[:n]})
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// write writes in place, as a shell's > does, so the file keeps its owner, mode and links.
func (f *files) write() error {
	const flags = unix.O_WRONLY | unix.O_CREAT | unix.O_TRUNC
	file, _, err := openRegular(f.path, flags)
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(path.Dir(f.path), 0o777); err == nil {
			file, _, err = openRegular(f.path, flags)
		}
	}
	if err != nil {
		return err
	}
	err = f.waiting(func() error {
		if err := f.send(&api.Frame{}); err != nil {
			return err
		}
		return f.receive(func(data []byte) error {
			f.agent.fileUsers.enter()
			defer f.agent.fileUsers.leave()
			_, err := file.Write(data)
			return err
		})
	})
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return f.stat()
}

func (f *files) list() error {
	var batch []*api.Entry
	count := 0
	var list func(dir string, depth uint32) error
	list = func(dir string, depth uint32) error {
		entries, err := os.ReadDir(dir)
		if dir != f.path && (errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist)) {
			return nil // It is listed, as by ls -R, without its content.
		} else if err != nil {
			return err
		}
		if count += len(entries); count > api.MaxEntries {
			return failure{unix.E2BIG, fmt.Sprintf("%s has more than %d entries; list less of it at a time", f.path, api.MaxEntries)}
		}
		for _, e := range entries {
			name := path.Join(dir, e.Name())
			info, err := os.Lstat(name)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			} else if err != nil {
				return err
			}
			if batch = append(batch, f.entry(name, info)); len(batch) == api.MaxFrameEntries {
				err, batch = f.reply(&api.Frame{Entries: batch}), nil
			}
			if err == nil && info.IsDir() && depth > 1 {
				err = list(name, depth-1)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	if err := list(f.path, f.GetList()); err != nil {
		return err
	}
	return f.reply(&api.Frame{Entries: batch})
}

func (f *files) makeDir() error {
	if info, err := os.Stat(f.path); err == nil && info.IsDir() {
		return &fs.PathError{Op: "mkdir", Path: f.path, Err: unix.EEXIST}
	}
	if err := os.MkdirAll(f.path, 0o777); err != nil {
		return err
	}
	return f.stat()
}

func (f *files) rename() error {
	to := f.resolve(f.GetRename())
	if _, err := os.Lstat(f.path); err != nil {
		return err
	}
	if err := os.MkdirAll(path.Dir(to), 0o777); err != nil {
		return err
	}
	if err := os.Rename(f.path, to); err != nil {
		return err
	}
	f.path = to
	return f.stat()
}

func (f *files) remove() error {
	if f.Path == "" || f.path == "/" {
		return failure{unix.EINVAL, "name a file or directory to remove, other than /"}
	}
	return os.RemoveAll(f.path)
}
