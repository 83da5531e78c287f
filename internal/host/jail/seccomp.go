package jail

import (
	"runtime"
	"slices"
	"strings"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"golang.org/x/sys/unix"
)

// Syscall is an entry in a seccomp allow-list. A call is allowed if any entry matches it.
type Syscall struct {
	Name string
	// Args are the values that its arguments must have, by position from zero. All 64 bits are compared.
	Args map[uint32]uint64 `json:",omitempty"`
}

// Allow returns entries for the system calls in a list, separated by white space, with any arguments.
func Allow(names string) (calls []Syscall) {
	for name := range strings.FieldsSeq(names) {
		calls = append(calls, Syscall{Name: name})
	}
	return calls
}

var runtimeCalls = Allow(`brk clock_gettime clock_nanosleep close epoll_create1 epoll_ctl epoll_pwait epoll_wait eventfd2 exit exit_group
	fcntl futex getpid getrandom gettid gettimeofday madvise mmap mprotect munmap nanosleep read restart_syscall rt_sigaction
	rt_sigprocmask rt_sigreturn sched_getaffinity sched_yield sigaltstack tgkill write`)

// filter sets no_new_privs and installs the allow-list, in every thread.
func filter(calls []Syscall) error {
	allowed := seccomp.SyscallGroup{Action: seccomp.ActionAllow, NamesWithCondtions: []seccomp.NameWithConditions{
		{Name: "clone", Conditions: seccomp.ArgumentConditions{{Argument: 0, Operation: seccomp.BitsSet, Value: unix.CLONE_THREAD}}},
	}}
	libcCalls, err := prepareLibc()
	if err != nil {
		return err
	}
	for _, call := range slices.Concat(runtimeCalls, libcCalls, calls) {
		var conditions seccomp.ArgumentConditions
		for position, value := range call.Args {
			conditions = append(conditions, seccomp.Condition{Argument: position, Operation: seccomp.Equal, Value: value})
		}
		if len(conditions) > 0 {
			allowed.NamesWithCondtions = append(allowed.NamesWithCondtions, seccomp.NameWithConditions{Name: call.Name, Conditions: conditions})
		} else if !slices.Contains(allowed.Names, call.Name) {
			allowed.Names = append(allowed.Names, call.Name)
		}
	}
	return load(seccomp.ActionErrno, allowed)
}

func load(otherwise seccomp.Action, group seccomp.SyscallGroup) error {
	// no_new_privs is set on one thread, and only that thread may then load the filter. LoadFilter does not stay on it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return seccomp.LoadFilter(seccomp.Filter{NoNewPrivs: true, Flag: seccomp.FilterFlagTSync, Policy: seccomp.Policy{
		DefaultAction: otherwise, Syscalls: []seccomp.SyscallGroup{group},
	}})
}
