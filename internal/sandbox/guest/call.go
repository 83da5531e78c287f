package guest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/util/escape"
)

const (
	// callTimeout is generous because an emulated guest on a busy host is slow. A guest that has died is
	// noticed at once, without it.
	callTimeout  = 2 * time.Minute
	maxGuestText = 2048
	// maxCalls is more than a sandbox at all of its limits has under way.
	maxCalls = 8192
)

// method is a method expression of [api.AgentClient].
type method[Request, Reply any] = func(api.AgentClient, context.Context, Request) (Reply, error)

// call makes one request of the agent.
func call[Request, Reply any](ctx context.Context, g *Guest, m method[Request, Reply], request Request) (Reply, error) {
	return await(ctx, g, func(Reply) {}, func(ctx context.Context) (Reply, error) {
		return m(g.conn.agent, guestDeadline{ctx, time.Now().Add(callTimeout)}, request)
	})
}

// send is call, for a request whose reply says nothing.
func send[Request any](ctx context.Context, g *Guest, m method[Request, *emptypb.Empty], request Request) error {
	_, err := call(ctx, g, m, request)
	return err
}

// guestDeadline has ttrpc tell the agent how long it has. It is not enforced here, since the host's time goes
// on while the VM is paused.
type guestDeadline struct {
	context.Context
	at time.Time
}

func (d guestDeadline) Deadline() (time.Time, bool) { return d.at, true }

// await runs work, which uses the connection, and returns at the latest when ctx, callTimeout or the VM has ended.
// discard gets a reply that comes after that.
func await[Reply any](ctx context.Context, g *Guest, discard func(Reply), work func(context.Context) (Reply, error)) (none Reply, _ error) {
	if err := g.WaitReady(ctx); err != nil {
		return none, err
	}
	ctx, cancel := g.clock.WithTimeout(ctx, callTimeout)
	defer cancel()
	type result struct {
		reply Reply
		err   error
	}
	// Sending disregards the context, and blocks if the guest has stopped reading.
	answer := make(chan result)
	if g.calls.Add(1) > maxCalls {
		g.stop(fmt.Errorf("the guest has left %d requests unanswered", maxCalls))
	}
	go func() {
		defer g.calls.Add(-1)
		reply, err := work(ctx)
		select {
		case answer <- result{reply, err}:
		case <-ctx.Done():
			if err == nil {
				discard(reply)
			}
		}
	}()
	select {
	case r := <-answer:
		if r.err == nil {
			return r.reply, nil
		}
		if !errors.Is(r.err, ttrpc.ErrClosed) && !g.Disconnected() && ctx.Err() == nil {
			return none, fromGuest(r.err)
		}
	case <-ctx.Done():
	case <-g.life.Done():
	}
	select {
	case <-g.life.Done():
	case <-ctx.Done():
	}
	if err := g.Err(); err != nil {
		return none, err
	}
	return none, fmt.Errorf("the guest did not answer: %w", context.Cause(ctx))
}

// ErrUnknownRequest is the answer of an agent that has no use for a request, as one in an older snapshot may.
var ErrUnknownRequest = errors.New("the agent does not know the request")

// guestError is an error that the guest reported. Only one of its codes is passed on, because
// containerd acts on codes: Unimplemented, for one, makes it repeat the call.
type guestError struct {
	text string
	code codes.Code
}

func (e guestError) Error() string { return e.text }

func (e guestError) Is(target error) bool {
	return e.code == codes.NotFound && target == errdefs.ErrNotFound || e.code == codes.Unimplemented && target == ErrUnknownRequest
}

func fromGuest(err error) error {
	s := status.Convert(err)
	return guestError{text: Printable(s.Message()), code: s.Code()}
}

// Printable shortens text from the guest, and escapes whatever a terminal could act on.
func Printable(text string) string { return escape.Unambiguous(text[:min(len(text), maxGuestText)]) }
