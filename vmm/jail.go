package vmm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// jail is a thread with a mount namespace of its own, rooted in a tmpfs that holds only read-only
// parts of the Tree. A process started from the thread inherits that root, and is killed when the
// thread ends, so neither it nor any mount can outlive the caller.
type jail struct {
	work chan func()
	quit chan struct{}
	// close ends the thread.
	close func()
}

// newJail makes a jail that holds the VMM's files and, besides, the given host directories by their
// names in the jail.
func newJail(tree Tree, extra map[string]string) (*jail, error) {
	j := &jail{work: make(chan func()), quit: make(chan struct{})}
	j.close = sync.OnceFunc(func() { close(j.quit) })
	onDisposableThread(func() {
		for {
			select {
			case f := <-j.work:
				f()
			case <-j.quit:
				return
			}
		}
	})
	dirs := map[string]string{}
	for _, name := range programDirs {
		dirs[name] = tree.path(vmmDir, name)
	}
	for name, dir := range extra {
		dirs[name] = dir
	}
	if err := j.do(func() error { return enterRoot(string(tree), dirs) }); err != nil {
		j.close()
		return nil, fmt.Errorf("make a jail: %w", err)
	}
	return j, nil
}

// onDisposableThread runs f in the background, on a thread that ends when f returns.
func onDisposableThread(f func()) {
	locked := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread never ends, and /proc/self shows its view. Hold it while another is found.
			onDisposableThread(f)
			runtime.UnlockOSThread()
			close(locked)
			return
		}
		close(locked)
		f()
	}()
	<-locked
}

// do runs f on the jail's thread, where paths resolve in the jail.
func (j *jail) do(f func() error) error {
	result := make(chan error, 1)
	select {
	case j.work <- func() { result <- f() }:
		return <-result
	case <-j.quit:
		return errors.New("the VM has stopped")
	}
}

// enterRoot gives the calling thread its new root, building it on top of the directory base.
func enterRoot(base string, dirs map[string]string) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	unix.Umask(0o022) // The thread now has a umask of its own.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	mounts := map[string]int{}
	for name, dir := range dirs {
		fd, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
		if err != nil {
			return fmt.Errorf("open %s: %w", dir, err)
		}
		defer unix.Close(fd)
		if err := restrict(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE); err != nil {
			return fmt.Errorf("make %s read-only: %w", dir, err)
		}
		mounts[name] = fd
	}
	if err := unix.Mount("jail", base, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=1m"); err != nil {
		return fmt.Errorf("mount a tmpfs: %w", err)
	}
	for name, fd := range mounts {
		dir := filepath.Join(base, name)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		if err := unix.MoveMount(fd, "", unix.AT_FDCWD, dir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return fmt.Errorf("mount %s: %w", dirs[name], err)
		}
	}
	if err := unix.Chdir(base); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("drop the host's root: %w", err)
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}

// restrict makes a mount read-only, with no setuid programs and no devices.
func restrict(dirfd int, path string, flags uint) error {
	return unix.MountSetattr(dirfd, path, flags, &unix.MountAttr{
		Attr_set: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV,
	})
}

// lockDown makes the jail's root read-only, and keeps its processes from ever holding a capability
// once they are not root.
func (j *jail) lockDown() error {
	return j.do(func() error {
		if err := restrict(unix.AT_FDCWD, "/", 0); err != nil {
			return fmt.Errorf("make the jail read-only: %w", err)
		}
		for capability := uintptr(0); ; capability++ {
			switch err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); {
			case errors.Is(err, unix.EINVAL): // Past the last one.
				return nil
			case err != nil:
				return fmt.Errorf("drop capabilities: %w", err)
			}
		}
	})
}

// start starts a program in the jail, as PID 1 of empty PID, network, IPC and UTS namespaces. The
// files become its descriptors from 3 on.
func (j *jail) start(user *syscall.Credential, output *os.File, files []*os.File, argv ...string) (*exec.Cmd, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	cmd := &exec.Cmd{
		Path: argv[0], Args: argv, Env: []string{}, Dir: "/",
		Stdin: null, Stdout: output, Stderr: output, ExtraFiles: files,
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
			Credential: user,
			Pdeathsig:  unix.SIGKILL,
			Setsid:     true,
		},
	}
	if err := withoutOOMProtection(func() error { return j.do(cmd.Start) }); err != nil {
		return nil, fmt.Errorf("start %s: %w", filepath.Base(argv[0]), err)
	}
	return cmd, nil
}

var oomScoreMu sync.Mutex

// withoutOOMProtection keeps the processes that start makes from inheriting a shim's protection
// from the OOM killer. Setting it on them afterwards would miss the children they had by then.
func withoutOOMProtection(start func() error) error {
	const file = "/proc/self/oom_score_adj"
	oomScoreMu.Lock()
	defer oomScoreMu.Unlock()
	score, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	if score[0] != '-' {
		return start()
	}
	if err := os.WriteFile(file, []byte("0"), 0); err != nil {
		return err
	}
	defer os.WriteFile(file, score, 0) //nolint:errcheck // Going without protection is no reason to fail.
	return start()
}
