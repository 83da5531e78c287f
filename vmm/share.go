package vmm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// The share is one directory under two names in virtiofsd's jail. Mount points are made through the
// writable name. virtiofsd serves the read-only one, so the guest cannot add, rename or replace any.
const (
	stagingDir = "/staging"
	shareDir   = "/share"
)

// share is the only view of the host's files that a VM has.
type share struct {
	jail *jail
	// descriptors is how many files virtiofsd may have open.
	descriptors uint64
	// worker returns the pid of the child from which virtiofsd serves.
	worker func() int
}

func newShare(tree Tree) (*share, error) {
	// virtiofsd reads /proc while it confines itself to the share.
	j, err := newJail(tree, map[string]string{"proc": "/proc"})
	if err != nil {
		return nil, err
	}
	err = j.do(func() error {
		if err := errors.Join(os.Mkdir(stagingDir, 0o755), os.Mkdir(shareDir, 0o755)); err != nil {
			return err
		}
		if err := unix.Mount(stagingDir, shareDir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		if err := restrict(unix.AT_FDCWD, shareDir, 0); err != nil {
			return err
		}
		// virtiofsd takes on the guest's user to make a file, and a restored one no longer hears of that user's
		// other groups. With this it keeps its capabilities meanwhile. The guest has checked permissions, and
		// could have claimed to be root anyway.
		const noSetuidFixup = 1 << 2
		if err := unix.Prctl(unix.PR_SET_SECUREBITS, noSetuidFixup, 0, 0, 0); err != nil {
			return err
		}
		// virtiofsd takes a copy of the namespace. Later mounts reach it only under a shared mount.
		return unix.Mount("", shareDir, "", unix.MS_SHARED, "")
	})
	if err != nil {
		j.close()
		return nil, fmt.Errorf("make the share: %w", err)
	}
	return &share{jail: j, descriptors: raiseDescriptorLimit()}, nil
}

// raiseDescriptorLimit raises the hard limit that virtiofsd will inherit, where that is allowed, and returns it.
func raiseDescriptorLimit() uint64 {
	const wanted = 1_000_000 // Just under the kernel's default fs.nr_open.
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return 4096
	}
	if limit.Max >= wanted || unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit.Cur, Max: wanted}) == nil {
		return wanted
	}
	return limit.Max
}

// serve starts virtiofsd, and returns a socket that is connected to it.
func (s *share) serve(output *os.File) (_ *exec.Cmd, client *os.File, err error) {
	var listener *os.File
	if err := s.jail.do(func() (err error) { listener, client, err = pendingConnection(); return err }); err != nil {
		return nil, nil, fmt.Errorf("make virtiofsd's socket: %w", err)
	}
	defer listener.Close()
	cmd, err := s.jail.start(nil, output, []*os.File{listener}, "/"+virtiofsdFile,
		"--fd=3", "--shared-dir="+shareDir, "--sandbox=namespace", "--seccomp=kill", "--log-level=error",
		"--cache=auto", "--xattr", "--killpriv-v2", "--announce-submounts", "--migration-mode=find-paths",
		// A file that the guest only remembers may be gone when the VM resumes.
		"--migration-on-error=guest-error",
		// With this capability, guest root could make a real device node on the host.
		"--modcaps=-mknod",
		// File handles would spare descriptors, but need a capability that opens any file on the file system.
		"--inode-file-handles=never", "--rlimit-nofile="+strconv.FormatUint(s.descriptors, 10),
	)
	if err != nil {
		client.Close()
		return nil, nil, err
	}
	s.worker = sync.OnceValue(func() int { return childInSession(cmd.Process.Pid) })
	return cmd, client, nil
}

// childInSession returns the leader itself if there is none. Not every kernel lists a process's children.
func childInSession(leader int) int {
	entries, _ := os.ReadDir("/proc") // Then there is none to be found.
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != leader {
			if session, _ := unix.Getsid(pid); session == leader {
				return pid
			}
		}
	}
	return leader
}

// pendingConnection returns a listening socket that has no name any more, and the one connection
// that is waiting on it. virtiofsd cannot be given a socket that is connected already.
func pendingConnection() (listener, client *os.File, err error) {
	var fds [2]int
	for i := range fds {
		if fds[i], err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			listener.Close()
			return nil, nil, err
		}
		if i == 0 {
			listener = os.NewFile(uintptr(fds[0]), "listener")
		}
	}
	client = os.NewFile(uintptr(fds[1]), "vhost-user")
	address := &unix.SockaddrUnix{Name: "/virtiofsd.sock"}
	err = errors.Join(unix.Bind(fds[0], address), unix.Listen(fds[0], 1), unix.Connect(fds[1], address), unix.Unlink(address.Name))
	if err != nil {
		listener.Close()
		client.Close()
		return nil, nil, err
	}
	return listener, client, nil
}

func (s *share) attach(name string, mount *os.File) error {
	if err := checkName(name); err != nil {
		return err
	}
	info, err := mount.Stat()
	if err != nil {
		return err
	}
	return s.jail.do(func() error {
		point := filepath.Join(stagingDir, name)
		if info.IsDir() {
			err = unix.Mkdir(point, 0o755)
		} else {
			err = unix.Mknod(point, unix.S_IFREG|0o644, 0)
		}
		if err == nil {
			err = unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, filepath.Join(shareDir, name), unix.MOVE_MOUNT_F_EMPTY_PATH)
		}
		if err != nil {
			return fmt.Errorf("add %s to the share: %w", mount.Name(), err)
		}
		return nil
	})
}

func (s *share) cover(name, path string, mount *os.File) error {
	if err := checkName(name); err != nil {
		return err
	}
	if !filepath.IsLocal(path) {
		return fmt.Errorf("%q is not a path beneath %s", path, name)
	}
	return s.jail.do(func() error {
		how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
		point, err := unix.Openat2(unix.AT_FDCWD, filepath.Join(shareDir, name, path), how)
		if err == nil {
			defer unix.Close(point)
			err = unix.MoveMount(int(mount.Fd()), "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
		}
		if err != nil {
			return fmt.Errorf("make %s read-only in the share: %w", mount.Name(), err)
		}
		return nil
	})
}

func (s *share) detach(name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	return s.jail.do(func() error {
		if err := unix.Unmount(filepath.Join(shareDir, name), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
			return fmt.Errorf("remove %s from the share: %w", name, err)
		}
		// Never recursively: that would reach the user's files if anything were still mounted here.
		return os.Remove(filepath.Join(stagingDir, name))
	})
}

// cloneAll returns a detached mount of what is attached under each name, with its covers.
func (s *share) cloneAll() (map[string]*os.File, error) {
	mounts := map[string]*os.File{}
	return mounts, s.jail.do(func() error {
		entries, err := os.ReadDir(stagingDir)
		if err != nil {
			return err
		}
		for _, e := range entries {
			fd, err := unix.OpenTree(unix.AT_FDCWD, filepath.Join(shareDir, e.Name()), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
			if err == nil {
				mounts[e.Name()] = os.NewFile(uintptr(fd), e.Name())
				err = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Propagation: unix.MS_PRIVATE})
			}
			if err != nil {
				return fmt.Errorf("keep %s of the share: %w", e.Name(), err)
			}
		}
		return nil
	})
}

func checkName(name string) error {
	if name != filepath.Base(name) || name == "." || !filepath.IsLocal(name) {
		return fmt.Errorf("%q is not a plain name", name)
	}
	return nil
}
