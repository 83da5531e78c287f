// Package progress tells a person how a long step is going.
package progress

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/escape"
)

const (
	terminalInterval = 200 * time.Millisecond
	logInterval      = 10 * time.Second
)

// Show prints title, and then how long the step has taken and what status returns: in place on a terminal, and
// otherwise a line now and then. The function that it returns ends that, with a last line if the step succeeded.
func Show(w io.Writer, title string, status func() string) (end func(err error)) {
	start, interval, done := time.Now(), logInterval, make(chan struct{})
	line := func() string {
		return fmt.Sprintf("  %v  %s", time.Since(start).Round(time.Second), escape.Text(status()))
	}
	show, erase := func() { _, _ = fmt.Fprintln(w, line()) }, ""
	if _, ok := columns(w); ok {
		interval, erase = terminalInterval, "\r\x1b[K"
		show = func() {
			width, _ := columns(w)
			_, _ = fmt.Fprintf(w, "%s%.*s", erase, width-1, line())
		}
	}
	_, _ = fmt.Fprintln(w, escape.Text(title))
	var showing sync.WaitGroup
	showing.Go(func() {
		for ticks := time.Tick(interval); ; show() {
			select {
			case <-done:
				return
			case <-ticks:
			}
		}
	})
	return func(err error) {
		close(done)
		showing.Wait()
		_, _ = io.WriteString(w, erase)
		if err == nil {
			_, _ = fmt.Fprintln(w, line())
		}
	}
}

func columns(w io.Writer) (n int, isTerminal bool) {
	f, ok := w.(*os.File)
	if !ok {
		return 0, false
	}
	size, err := unix.IoctlGetWinsize(int(f.Fd()), unix.TIOCGWINSZ)
	if err != nil || size.Col == 0 {
		return 0, false
	}
	return int(size.Col), true
}

// Bytes spells a size for a status.
func Bytes(n int64) string { return fmt.Sprintf("%.1f MiB", float64(n)/(1<<20)) }
