package sandbox

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

const (
	// callTimeout is generous because an emulated guest on a busy host is slow. A guest that has died is
	// noticed at once, without it.
	callTimeout  = 2 * time.Minute
	maxGuestText = 2048
	// maxCalls is more than a sandbox at all of its limits has under way.
	maxCalls = 8192
)

var errAsleep = errors.New("the sandbox is suspended")

type method[Request, Reply any] = func(context.Context, Request) (Reply, error)

// call makes one request of the agent. It resumes a guest that is suspended, unless ctx is [unhurried].
func call[Request, Reply any](ctx context.Context, g *guest, m method[Request, Reply], request Request) (none Reply, _ error) {
	for {
		if err := g.awaken(ctx); err != nil {
			return none, err
		}
		reply, err := send(ctx, g, func(ctx context.Context, request Request) (Reply, error) {
			g.still.RLock()
			defer g.still.RUnlock()
			if g.isSuspended() {
				return none, errAsleep
			}
			if ctx.Err() != nil { // The caller has left while the guest was being saved.
				return none, ctx.Err()
			}
			return m(ctx, request)
		}, request)
		if !errors.Is(err, errAsleep) {
			return reply, err
		}
	}
}

// tell is call, for a request whose reply says nothing.
func tell[Request any](ctx context.Context, g *guest, m method[Request, *emptypb.Empty], request Request) error {
	_, err := call(ctx, g, m, request)
	return err
}

// send is call, for whoever holds g.still.
func send[Request, Reply any](ctx context.Context, g *guest, m method[Request, Reply], request Request) (none Reply, _ error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	type result struct {
		reply Reply
		err   error
	}
	// Sending disregards the context, and blocks if the guest has stopped reading.
	answer := make(chan result, 1)
	if g.calls.Add(1) > maxCalls {
		g.stop(fmt.Errorf("the guest has left %d requests unanswered", maxCalls))
	}
	go func() {
		defer g.calls.Add(-1)
		reply, err := m(ctx, request)
		answer <- result{reply, err}
	}()
	select {
	case r := <-answer:
		if r.err == nil || errors.Is(r.err, errAsleep) {
			return r.reply, r.err
		}
		if !errors.Is(r.err, ttrpc.ErrClosed) && !g.session.IsClosed() && ctx.Err() == nil {
			return none, fromGuest(r.err)
		}
	case <-ctx.Done():
	case <-g.life.Done():
	}
	select {
	case <-g.life.Done():
		return none, g.stopped()
	case <-ctx.Done():
		return none, fmt.Errorf("the guest did not answer: %w", ctx.Err())
	}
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
