package sandbox

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/audit"
)

const (
	// firstID is the number of a sandbox's first container, and of that container's first process.
	firstID = 1
	// statusKilled is the status of a process that went down with the VM. Only the agent can report zero.
	statusKilled = 128 + uint32(unix.SIGKILL)
	// killGrace is how long the guest has to obey a SIGKILL for a container before the VM gets it.
	killGrace = 8 * time.Second
	// maxProcesses bounds a sandbox's containers and execs together.
	maxProcesses = 1024
)

var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

// IO is where a process's standard streams lead. Nil stands for /dev/null. The writers are closed
// when their streams end.
type IO struct {
	Stdin          io.Reader
	Stdout, Stderr io.WriteCloser
}

// Process is a container's first process, or an exec.
type Process struct {
	container *Container
	id        uint32
	command   []string
	streams   [3]*stream
	killing   sync.Once
	// signalled is set by a signal that asks the process to end. writing counts the writes of output
	// that are under way.
	signalled atomic.Bool
	writing   atomic.Int32

	// exited is closed once status and lostTo are set.
	exited chan struct{}
	status uint32
	// lostTo is the failure, of the VM or of the launch, that ended the process, if one did.
	lostTo  error
	drained chan struct{}
}

func (s *Sandbox) newID() uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastID++
	return s.lastID
}

// launch opens a process's streams, has send make the process, and starts copying.
func (c *Container) launch(ctx context.Context, id uint32, command []string, stdio IO, send func(*api.Stdio) error) (_ *Process, err error) {
	s := c.sandbox
	p := &Process{container: c, id: id, command: command, exited: make(chan struct{}), drained: make(chan struct{})}
	// The exit can arrive before the reply does.
	s.mu.Lock()
	if len(s.running) >= maxProcesses {
		s.mu.Unlock()
		return nil, fmt.Errorf("a sandbox runs at most %d containers and execs at once: %w", maxProcesses, errdefs.ErrResourceExhausted)
	}
	s.running[id] = p
	s.unfinished++
	s.audit.Add(p.record(audit.KindExec))
	s.mu.Unlock()
	defer func() {
		if err != nil {
			s.finish(id, statusKilled, err)
			p.Close()
			s.processFinished()
		}
	}()

	for i, wanted := range []bool{stdio.Stdin != nil, stdio.Stdout != nil, stdio.Stderr != nil} {
		if wanted {
			if p.streams[i], err = s.guest.openStream(ctx); err != nil {
				return nil, err
			}
		}
	}
	if err := send(&api.Stdio{Stdin: p.streams[0].id(), Stdout: p.streams[1].id(), Stderr: p.streams[2].id()}); err != nil {
		return nil, err
	}
	p.copyStreams(stdio)
	return p, nil
}

// copyStreams copies in the background. Close, and closing the ends in stdio, interrupt it.
func (p *Process) copyStreams(stdio IO) {
	if in := p.streams[unix.Stdin]; in != nil {
		go func() {
			_, _ = io.Copy(in, struct{ io.Reader }{stdio.Stdin}) // However it ends, the process sees end-of-file.
			_ = in.CloseWrite()
		}()
	}
	var output sync.WaitGroup
	for fd, to := range map[int]io.WriteCloser{unix.Stdout: stdio.Stdout, unix.Stderr: stdio.Stderr} {
		if to == nil {
			continue
		}
		output.Go(func() {
			defer to.Close()
			from := p.streams[fd]
			_, _ = io.Copy(countedWriter{to, &p.writing}, from)
			from.Close() // If it was the writing that failed, the process gets SIGPIPE.
			if fd == unix.Stderr || stdio.Stderr == nil {
				p.explainLoss(to)
			}
			if c := p.container; p.id == c.id && c.files.plan.Guest.Process.Terminal {
				p.mentionHeld(to)
			}
		})
	}
	go func() {
		output.Wait()
		close(p.drained)
		<-p.exited
		p.container.sandbox.processFinished()
	}()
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

// explainLoss tells the user why the output ends, if that is because the sandbox expired or the VM failed.
func (p *Process) explainLoss(to io.Writer) {
	if reason := p.container.sandbox.expired.Load(); reason != nil {
		fmt.Fprintf(to, "agentbox: stopped the sandbox: %s\n", *reason)
		return
	}
	if !p.container.sandbox.guest.session.IsClosed() {
		return
	}
	<-p.exited
	if p.lostTo != nil {
		fmt.Fprintf(to, "agentbox: the VM stopped: %s\n", strings.TrimSpace(p.lostTo.Error()))
	}
}

// finish records the exit of a process, unless there is no such process running.
func (s *Sandbox) finish(id, status uint32, lostTo error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.running[id]; p != nil {
		delete(s.running, id)
		p.status, p.lostTo = status, lostTo
		s.logExit(p)
		close(p.exited)
	}
}

// processFinished frees the VM's memory as soon as nothing is left in it. Engines can take any
// length of time to delete a container that has exited.
func (s *Sandbox) processFinished() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished--; s.unfinished == 0 {
		s.guest.stop(errShutDown)
	}
}

// Exited is closed once the process has exited.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Status returns the exit status. It may be called once Exited is closed.
func (p *Process) Status() uint32 { return p.status }

// Drain waits until all of the process's output has been written, or for limit, since a background
// process may hold the streams open.
//
// With patient, the time that a slow reader takes does not count. Without a VM's buffers in
// between, the process would be blocked and still running. A signal to stop ends that patience.
func (p *Process) Drain(limit time.Duration, patient bool) {
	const step = 20 * time.Millisecond
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for limit > 0 {
		select {
		case <-p.drained:
			return
		case <-ticker.C:
		}
		if !patient || p.writing.Load() == 0 || p.signalled.Load() || p.container.sandbox.guest.life.Err() != nil {
			limit -= step
		}
	}
}

func (p *Process) hasExited() bool { return isClosed(p.exited) }

// Resize sets the size of the process's terminal.
func (p *Process) Resize(ctx context.Context, rows, columns uint32) error {
	g := p.container.sandbox.guest
	if !isClosed(g.ready) {
		return errIncomplete
	}
	err := tell(ctx, g, g.agent.Resize, &api.ResizeRequest{Process: p.id, Rows: rows, Columns: columns})
	if p.hasExited() || errdefs.IsNotFound(err) {
		return nil // There is no terminal left to be the wrong size.
	}
	return err
}

// Close ends the process's streams, dropping any output that is still in the guest.
func (p *Process) Close() {
	for _, s := range p.streams {
		if s != nil {
			s.Close()
		}
	}
}
