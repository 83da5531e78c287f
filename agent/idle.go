package agent

import (
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"
)

// Idle is the first process of a container whose work is all done by execs. It returns after SIGTERM, once the other
// processes have ended too, since the kernel would kill them.
func Idle() {
	signal.Ignore(unix.SIGCHLD) // The kernel then reaps orphans.
	// A stray signal from within, as by `kill -HUP -1`, must not end the container.
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGQUIT)
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGTERM)
	<-ended
	// The others have most often been signalled too, and some take a second signal for an order to drop everything.
	time.AfterFunc(2*time.Second, func() { _ = unix.Kill(-1, unix.SIGTERM) })
	for unix.Kill(-1, 0) == nil {
		time.Sleep(10 * time.Millisecond)
	}
}
