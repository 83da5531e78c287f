package sandbox

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/sandbox/guest"
)

// IO is where a process's standard streams lead. Nil stands for /dev/null. The writers are closed
// when their streams end, and must be safe for concurrent use.
type IO struct {
	Stdin          io.Reader
	Stdout, Stderr io.WriteCloser
	// Terminal means that Stdout is a terminal, and has the process's errors too.
	Terminal bool
}

func (stdio IO) any() bool { return stdio.Stdin != nil || stdio.Stdout != nil || stdio.Stderr != nil }

// printNotice writes a message from agentbox to where the process's errors go.
func (stdio IO) printNotice(text string) {
	switch {
	case stdio.Stderr != nil:
		fmt.Fprintf(stdio.Stderr, "agentbox: %s\n", text)
	case stdio.Stdout != nil && stdio.Terminal:
		fmt.Fprintf(stdio.Stdout, "agentbox: %s\r\n", text)
	}
}

// notify has a message printed beside the process's output. It drops one if the last has not been read yet.
func (p *Process) notify(text string) {
	select {
	case p.notices <- text:
	default:
	}
}

func (p *Process) openStreams(ctx context.Context, stdio IO) (guest.Stdio, error) {
	var ids [3]uint32
	for fd, wanted := range []bool{stdio.Stdin != nil, stdio.Stdout != nil, stdio.Stderr != nil} {
		if !wanted {
			continue
		}
		stream, err := p.container.sandbox.openStream(ctx)
		if err != nil {
			return guest.Stdio{}, err
		}
		p.streams[fd], ids[fd] = stream, stream.StreamID()
	}
	return guest.Stdio{Stdin: ids[unix.Stdin], Stdout: ids[unix.Stdout], Stderr: ids[unix.Stderr]}, nil
}

// copyStreams copies in the background. Its goroutines belong to the process, not the sandbox, since they wait for
// the client: Close, and closing the ends in stdio, end them.
func (p *Process) copyStreams(stdio IO) {
	if in := p.streams[unix.Stdin]; in != nil {
		go func() {
			_, _ = io.Copy(in, struct{ io.Reader }{stdio.Stdin}) // However it ends, the process sees end-of-file.
			_ = in.CloseWrite()
		}()
	}
	var output sync.WaitGroup
	if stdio.Stdout != nil && stdio.Stderr != nil {
		output.Go(func() {
			defer stdio.Stdout.Close()
			p.copyOutput(stdio.Stdout, p.streams[unix.Stdout])
		})
	}
	if stdio.Stderr != nil {
		output.Go(func() { p.copyWithNotices(stdio, stdio.Stderr, p.streams[unix.Stderr]) })
	} else if stdio.Stdout != nil {
		output.Go(func() { p.copyWithNotices(stdio, stdio.Stdout, p.streams[unix.Stdout]) })
	}
	go func() {
		output.Wait()
		close(p.drained)
		<-p.exited
		p.container.sandbox.processFinished()
	}()
}

func (p *Process) copyOutput(to io.Writer, from *Stream) {
	if _, err := io.Copy(countedWriter{to, &p.writing}, from); err == nil && p.container.sandbox.guest.ReleasesOutput() {
		from.hangUp.Do(func() {})
	}
	from.Close() // If it was the writing that failed, the process gets SIGPIPE.
}

// copyWithNotices copies the stream that also carries agentbox's own messages.
func (p *Process) copyWithNotices(stdio IO, to io.WriteCloser, from *Stream) {
	defer to.Close()
	if p.isMain() {
		for _, text := range p.container.workload.StartNotices() {
			stdio.printNotice(text)
		}
	}
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		p.copyOutput(to, from)
	}()
	for copying := true; copying; {
		select {
		case text := <-p.notices:
			stdio.printNotice(text)
		case <-copied:
			copying = false
		}
	}
	if text := p.whyOutputEnded(); text != "" {
		fmt.Fprintf(to, "agentbox: %s\n", text)
	}
	if p.isMain() && stdio.Terminal {
		<-p.exited
		for _, text := range p.container.workload.ExitNotices() {
			stdio.printNotice(text)
		}
	}
}

// whyOutputEnded returns nothing, unless the sandbox expired or the VM failed.
func (p *Process) whyOutputEnded() string {
	s := p.container.sandbox
	s.mu.Lock()
	expired := s.expired
	s.mu.Unlock()
	if expired != "" {
		return "stopped the sandbox: " + expired
	}
	if !s.guest.Disconnected() {
		return ""
	}
	<-p.exited
	if p.lostTo == nil {
		return ""
	}
	return "the VM stopped: " + strings.TrimSpace(p.lostTo.Error())
}

type countedWriter struct {
	io.Writer
	underWay *atomic.Int32
}

func (w countedWriter) Write(b []byte) (int, error) {
	w.underWay.Add(1)
	defer w.underWay.Add(-1)
	return w.Writer.Write(b)
}

// Drain waits until all of the process's output has been written, or for limit, since a background
// process may hold the streams open.
//
// With patient, the time that a slow reader takes does not count, and nor does a pause of the VM. Without a VM's
// buffers in between, the process would be blocked and still running. A signal to stop ends that patience.
func (p *Process) Drain(limit time.Duration, patient bool) {
	const step = 20 * time.Millisecond
	g, ticker := p.container.sandbox.guest, time.NewTicker(step)
	defer ticker.Stop()
	for limit > 0 {
		select {
		case <-p.drained:
			return
		case <-ticker.C:
		}
		excused := p.writing.Load() > 0 || g.Clock().Paused()
		if !patient || !excused || p.signalled.Load() || g.Life().Err() != nil {
			limit -= step
		}
	}
}
