package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/vmm"
)

const (
	// These are generous because an emulated guest on a busy host is slow. A guest that has died is
	// noticed at once, without them.
	restoreTimeout = 30 * time.Second
	bootTimeout    = 2 * time.Minute
	callTimeout    = 2 * time.Minute

	maxGuestText   = 2048
	consoleHeading = "; the console's last lines:\n"
)

var errShutDown = errors.New("the VM was shut down")

// guest is a VM and the connection to its agent. Nothing that the guest does or omits can hold up a
// caller beyond a timeout.
type guest struct {
	// nic is the host's end of the guest's network card.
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
}

// startGuest returns while a VM is restored from a template, or boots if that is nil or fails. onEvent,
// if set, gets the agent's events in order.
func startGuest(config vmm.Config, template *vmm.Template, onEvent func(*api.Event)) (g *guest, err error) {
	g = &guest{ready: make(chan struct{}), done: make(chan struct{})}
	if g.nic, config.NIC, err = vmm.SocketPair(); err != nil {
		return nil, err
	}
	g.life, g.stop = context.WithCancelCause(context.Background())
	go func() {
		defer close(g.done)
		defer g.nic.Close()
		l, err := restoreOrBoot(g.life, config, template)
		if config.NIC.Close(); err != nil {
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

// close stops the VM and waits until it is gone. It must not be called from onEvent.
func (g *guest) close() {
	g.stop(errShutDown)
	<-g.done
}

// call makes one request of the agent.
func call[Request, Reply any](ctx context.Context, g *guest, method func(context.Context, Request) (Reply, error), request Request) (none Reply, _ error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	type result struct {
		reply Reply
		err   error
	}
	// Sending disregards the context, and blocks if the guest has stopped reading.
	answer := make(chan result, 1)
	go func() {
		reply, err := method(ctx, request)
		answer <- result{reply, err}
	}()
	select {
	case r := <-answer:
		if r.err == nil {
			return r.reply, nil
		}
		if !errors.Is(r.err, ttrpc.ErrClosed) && !g.session.IsClosed() && ctx.Err() == nil {
			return none, fromGuest(r.err)
		}
	case <-ctx.Done():
	case <-g.life.Done():
	}
	select {
	case <-g.life.Done():
		return none, fmt.Errorf("the VM has stopped: %w", context.Cause(g.life))
	case <-ctx.Done():
		return none, fmt.Errorf("the guest did not answer: %w", ctx.Err())
	}
}

// tell is call, for a request whose reply says nothing.
func tell[Request any](ctx context.Context, g *guest, method func(context.Context, Request) (*emptypb.Empty, error), request Request) error {
	_, err := call(ctx, g, method, request)
	return err
}

// guestError is an error that the guest reported. Only one of its codes is believed, because
// containerd acts on codes: Unimplemented, for one, makes it repeat the call.
type guestError struct {
	text     string
	notFound bool
}

func (e guestError) Error() string        { return e.text }
func (e guestError) Is(target error) bool { return e.notFound && target == errdefs.ErrNotFound }

func fromGuest(err error) error {
	s := status.Convert(err)
	return guestError{text: printable(s.Message()), notFound: s.Code() == codes.NotFound}
}

// printable shortens text from the guest, and escapes whatever a terminal could act on.
func printable(text string) string {
	quoted := strconv.Quote(text[:min(len(text), maxGuestText)])
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
