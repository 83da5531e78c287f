package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/vmm"
)

const (
	// These are generous because an emulated guest on a busy host is slow. A guest that has died is
	// noticed at once, without them.
	bootTimeout = 2 * time.Minute
	callTimeout = 2 * time.Minute

	maxGuestText   = 2048
	consoleHeading = "; the console's last lines:\n"
)

var errShutDown = errors.New("the VM was shut down")

// guest is a VM and the connection to its agent. Nothing that the guest does or omits can hold up a
// caller beyond a timeout.
type guest struct {
	vm      vmm.VM
	session *yamux.Session
	agent   api.AgentClient

	// ready is closed once the agent has answered, and kernel is set.
	ready  chan struct{}
	kernel string
	// life ends with the first reason to stop the VM.
	life context.Context
	stop context.CancelCauseFunc
	// done is closed once the VM is gone and its last event has been handled.
	done chan struct{}

	// openMu makes streams arrive in the order of their numbers, which the agent relies on.
	openMu sync.Mutex
}

// startGuest starts a VM and returns while it boots. onEvent, if set, gets the agent's events in order.
func startGuest(config vmm.Config, onEvent func(*api.Event)) (*guest, error) {
	vm, err := vmm.Start(config)
	if err != nil {
		return nil, fmt.Errorf("start the VM: %w", err)
	}
	g := &guest{vm: vm, ready: make(chan struct{}), done: make(chan struct{})}
	g.life, g.stop = context.WithCancelCause(context.Background())
	if g.session, err = yamux.Client(&noPings{ReadWriteCloser: vm.Control()}, api.SessionConfig()); err != nil {
		vm.Close()
		return nil, err
	}
	// The guest has no reason to open a stream.
	err = g.session.GoAway()
	control, openErr := g.session.OpenStream()
	if err = errors.Join(err, openErr); err != nil {
		vm.Close()
		return nil, fmt.Errorf("start the VM: %w", withConsole(errors.Join(err, vm.Err()), vm))
	}
	client := ttrpc.NewClient(api.Stream{Stream: control})
	g.agent = api.NewAgentClient(client)

	context.AfterFunc(g.life, vm.Close)
	go func() {
		defer close(g.done)
		err := g.serve(min(vm.MaxInodes(), size{memory: config.Memory}.maxInodes()), onEvent)
		// A dying VM breaks the connection first. Its own account is the better one.
		select {
		case <-vm.Done():
			err = vm.Err()
		case <-time.After(time.Second):
		}
		g.stop(withConsole(err, vm))
		vm.Close()
		g.session.Close()
		client.Close()
	}()
	return g, nil
}

// serve greets the agent, then handles its events until the connection breaks.
func (g *guest) serve(maxInodes uint64, onEvent func(*api.Event)) error {
	late := time.AfterFunc(bootTimeout, func() {
		g.stop(withConsole(fmt.Errorf("the guest did not boot within %v", bootTimeout), g.vm))
	})
	defer late.Stop()
	// The clock is read once the agent answers, or it would be behind by the time that booting takes.
	if _, err := g.agent.StepClock(g.life, &api.StepClockRequest{}); err != nil {
		return fromGuest(err)
	}
	entropy := make([]byte, 64)
	rand.Read(entropy)
	reply, err := g.agent.Init(g.life, &api.InitRequest{UnixNanos: time.Now().UnixNano(), Entropy: entropy, MaxInodes: maxInodes})
	if err != nil {
		return fromGuest(err)
	}
	events, err := g.agent.Events(g.life, &emptypb.Empty{})
	if err != nil {
		return fromGuest(err)
	}
	late.Stop()
	g.kernel = printable(reply.KernelRelease)
	close(g.ready)
	for {
		event, err := events.Recv()
		if err != nil {
			return fmt.Errorf("lost the guest's agent: %w", fromGuest(err))
		}
		if onEvent != nil {
			onEvent(event)
		}
	}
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
