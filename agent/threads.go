package agent

import (
	"errors"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// timerSlack is how late the agent's own timers may be. While a goroutine runs, Go's runtime wakes a thread
	// every 20 µs to look at it, and in a guest each of those timers is two exits and a switch of tasks.
	timerSlack = 3 * time.Millisecond
	// usualTimerSlack is the kernel's default.
	usualTimerSlack = 50 * time.Microsecond
)

// quietThreads keeps the agent's threads from waking the guest's CPUs for nothing. The agent mostly passes
// requests on, and with a second thread running, each would be handed from one CPU to another.
func quietThreads() error {
	runtime.GOMAXPROCS(1)
	// Later threads inherit it.
	threads, err := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if err := writeValue("/proc/"+thread.Name()+"/timerslack_ns", strconv.Itoa(int(timerSlack))); !errors.Is(err, fs.ErrNotExist) && err != nil {
			return err
		}
	}
	return err
}

// withUsualTimers calls start, whose child process must not inherit the agent's timer slack.
func withUsualTimers(start func() (int, error)) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(usualTimerSlack), 0, 0, 0); err != nil {
		return 0, err
	}
	defer unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(timerSlack), 0, 0, 0) //nolint:errcheck // As the call above has not failed.
	return start()
}
