// Package share opens the host files that a VM is to see, and refuses those that it must never see.
package share

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Source is a file or directory that has been opened and found fit to share. Everything after the
// opening goes through its descriptor, so swapping the path for another changes nothing.
type Source struct {
	file *os.File
	// Path is where the source really is, with links resolved.
	Path                string
	IsDir               bool
	readOnly, recursive bool
}

// Open opens the source of a mount. With recursive, the mounts beneath it are part of it.
func (s *Sensitive) Open(path string, readOnly, recursive bool) (_ *Source, err error) {
	file, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot mount %s: %w", path, errors.Unwrap(err))
	}
	defer func() {
		if err != nil {
			file.Close()
			err = fmt.Errorf("cannot mount %s: %w", path, err)
		}
	}()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	source := &Source{file: file, IsDir: info.IsDir(), readOnly: readOnly, recursive: recursive}
	if source.Path, err = os.Readlink(source.procPath()); err != nil {
		return nil, err
	}
	if err := s.judge(source, info); err != nil {
		return nil, err
	}
	switch {
	case info.Mode()&fs.ModeSocket != 0:
		return nil, errors.New("it is a Unix socket, and the guest's kernel cannot connect to the host's; remove the mount")
	case !info.IsDir() && !info.Mode().IsRegular():
		return nil, errors.New("it is a device or a pipe, which cannot cross between kernels; remove the mount")
	}
	return source, nil
}

func (s *Source) procPath() string { return fmt.Sprintf("/proc/self/fd/%d", s.file.Fd()) }

// Writable reports whether the guest can change the source.
func (s *Source) Writable() bool { return !s.readOnly }

// Clone returns a detached mount of the source. Its flags are final before it is attached anywhere:
// a remount afterwards would not reach virtiofsd's namespace.
func (s *Source) Clone() (*os.File, error) {
	flags := uint(unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH)
	if s.recursive {
		flags |= unix.AT_RECURSIVE
	}
	fd, err := unix.OpenTree(int(s.file.Fd()), "", flags)
	if err != nil {
		return nil, fmt.Errorf("clone the mount of %s: %w", s.Path, err)
	}
	mount := os.NewFile(uintptr(fd), s.Path)
	// Were the clone not private, unmounting it would unmount what is under the source too.
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if s.readOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attr); err != nil {
		mount.Close()
		return nil, fmt.Errorf("restrict the mount of %s (this needs Linux 5.12): %w", s.Path, err)
	}
	return mount, nil
}

// Read returns the present content of a file of at most limit bytes.
func (s *Source) Read(limit int64) ([]byte, error) {
	info, err := s.file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() > limit {
		return nil, fmt.Errorf("%s is larger than %d bytes", s.Path, limit)
	}
	return os.ReadFile(s.procPath())
}

// Close closes the source. Its clones stay.
func (s *Source) Close() error { return s.file.Close() }
