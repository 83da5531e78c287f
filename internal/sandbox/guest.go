package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/vmm"
)

const consoleHeading = "; the console's last lines:\n"

var (
	errShutDown = errors.New("the VM was shut down")
	errExited   = errors.New("it has exited")
)

// guest is a VM and the connection to its agent. Nothing that the guest does or omits can hold up a
// caller beyond a timeout.
type guest struct {
	// nic is the host's end of the network card that the guest starts with.
	nic net.Conn

	// ready is closed once the agent has answered, and link is set.
	ready chan struct{}
	*link
	// life ends with the first reason to stop the VM.
	life context.Context
	stop context.CancelCauseFunc
	// done is closed once the VM is gone and its last event has been handled.
	done chan struct{}

	// openMu makes streams arrive in the order of their numbers, which the agent relies on.
	openMu sync.Mutex
	// streams counts those that the host has not closed, and calls the requests that the guest has not taken or answered.
	streams, calls atomic.Int32
	// used is set by whatever keeps the sandbox from being idle.
	used atomic.Bool

	// still is held for reading by each call, and for writing to save, suspend or resume the guest.
	still sync.RWMutex
	// resumed is nil unless the guest is suspended. It is closed when that ends.
	resumed atomic.Pointer[chan struct{}]
	// onResume is given the reason, and the network card if that is a new one.
	onResume func(why string, nic net.Conn)
}

// starter makes a VM that has the network card, and ends with life.
type starter func(life context.Context, nic *os.File) (*link, error)

// startGuest returns while start runs. onEvent, if set, gets the agent's events in order.
func startGuest(start starter, onEvent func(*api.Event)) (*guest, error) {
	ours, theirs, err := vmm.SocketPair()
	if err != nil {
		return nil, err
	}
	g := &guest{nic: ours, ready: make(chan struct{}), done: make(chan struct{})}
	g.life, g.stop = context.WithCancelCause(context.Background())
	go func() {
		defer close(g.done)
		defer g.nic.Close()
		l, err := start(g.life, theirs)
		if theirs.Close(); err != nil {
			g.stop(err)
			return
		}
		defer l.hangUp()
		g.link = l
		close(g.ready)
		g.stop(l.explain(l.serve(onEvent)))
	}()
	return g, nil
}

func withConsole(err error, vm vmm.VM) error {
	if console := vm.Console(); console != "" {
		return fmt.Errorf("%w%s%s", err, consoleHeading, console)
	}
	return err
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (g *guest) waitReady(ctx context.Context) error {
	select {
	case <-g.ready:
		return nil
	case <-g.life.Done():
		return fmt.Errorf("boot the VM: %w", context.Cause(g.life))
	case <-ctx.Done():
		return ctx.Err()
	}
}

// stopped is the error once life has ended.
func (g *guest) stopped() error { return fmt.Errorf("the VM has stopped: %w", context.Cause(g.life)) }

// causeOf replaces the failure of work on the VM, if that has stopped meanwhile and so took its files and sockets away.
func (g *guest) causeOf(err error) error {
	switch {
	case err == nil || g.life.Err() == nil:
		return err
	case errors.Is(context.Cause(g.life), errShutDown):
		return errExited
	}
	return g.stopped()
}

// close stops the VM and waits until it is gone. It must not be called from onEvent.
func (g *guest) close() {
	g.stop(errShutDown)
	<-g.done
}
