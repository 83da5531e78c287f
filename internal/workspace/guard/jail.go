package guard

import (
	"os"
	"path"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/jail"
)

// processName is the guard's argv[0]. The guard is the calling program, run again under this name.
const processName = "agentbox-guard"

// The guard's root has these and /proc/self/fd, and nothing else.
const (
	workspaceDir = "/workspace"
	storeDir     = "/held"
	undoDir      = "/undo"
)

// flushRequest is a byte that no Config has.
const flushRequest = 0

// The guard's descriptors. Its standard input has its Config and any number of flushRequest, and ends when it is to stop. Its
// standard output has an empty line when it is ready, and then an Event on each line, or an empty one for a flushRequest.
const (
	fdFUSE = 3 + iota
	fdLock
)

// capabilities let the guard work on any user's files. The kernel also wants CAP_SYS_ADMIN for
// passthrough, so the filter leaves it no other use but extended attributes.
const capabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID | 1<<unix.CAP_SYS_ADMIN

// fileCalls has uname because Go asks for the kernel's version before it will use copy_file_range, which shares blocks.
const fileCalls = `copy_file_range dup3 fallocate fchmod fchmodat fchownat flock fstat fstatfs fsync getdents64 getxattr
	linkat listxattr lseek mkdirat mknodat newfstatat openat openat2 pread64 pwrite64 readlinkat removexattr renameat2
	sendfile setxattr statx symlinkat truncate uname unlinkat utimensat writev`

// The ioctls of /dev/fuse that register a file for passthrough.
const (
	backingOpen  = 0x4010e501
	backingClose = 0x4004e502
)

// jailSpec leaves a guard with only the workspace, its store and the FUSE device.
func jailSpec(c Config, files Files, device *os.File) jail.Spec {
	mounts := map[string]*os.File{path.Join(workspaceDir, c.File): files.Workspace, storeDir: files.Store}
	if c.MaxUndo > 0 {
		mounts[undoDir] = files.Undo
	}
	return jail.Spec{
		Name: processName, MaxProcs: 2, Capabilities: capabilities, ProcSelfFD: true,
		Umask:  0, // The guest has applied its own.
		Mounts: mounts,
		// While requests come, Go's monitor thread would wake every 20 µs, for a sixth of the guard's CPU.
		TimerSlack: time.Millisecond,
		Files:      []*os.File{device, files.Lock},
		Syscalls: append(jail.Allow(fileCalls),
			jail.Syscall{Name: "ioctl", Args: map[uint32]uint64{1: backingOpen}},
			jail.Syscall{Name: "ioctl", Args: map[uint32]uint64{1: backingClose}}),
	}
}
