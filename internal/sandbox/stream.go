package sandbox

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/agentbox/agentbox/agent/api"
)

// stream is a byte stream to the agent. Closing it also closes whatever the agent has joined it to.
type stream struct {
	api.Stream
	guest  *guest
	hangUp sync.Once
}

func (g *guest) openStream(ctx context.Context) (*stream, error) {
	return call(ctx, g, func(ctx context.Context, _ struct{}) (*stream, error) {
		g.openMu.Lock()
		defer g.openMu.Unlock()
		opened, err := g.session.OpenStream()
		if err != nil {
			return nil, err
		}
		s := &stream{Stream: api.Stream{Stream: opened}, guest: g}
		if ctx.Err() != nil { // The caller has left.
			s.Close()
		}
		return s, ctx.Err()
	}, struct{}{})
}

// id returns the stream's number, or zero for nil.
func (s *stream) id() uint32 {
	if s == nil {
		return 0
	}
	return s.StreamID()
}

func (s *stream) Close() error {
	s.hangUp.Do(func() {
		// A failure here means that the VM, and the other end with it, is on its way out.
		go tell(context.Background(), s.guest, s.guest.agent.Hangup, &api.HangupRequest{Stream: s.id()}) //nolint:errcheck
	})
	return s.Stream.Close()
}

// dialLoopback connects to a server on the guest's own loopback, which no packet can reach.
func (g *guest) dialLoopback(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
	s, err := g.openStream(ctx)
	if err != nil {
		return nil, err
	}
	if err := tell(ctx, g, g.agent.Dial, &api.DialRequest{Stream: s.id(), Address: to.String()}); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// syncClock corrects the guest's clock if it is certainly wrong.
func (g *guest) syncClock(ctx context.Context) error {
	sent := time.Now()
	reply, err := call(ctx, g, g.agent.StepClock, &api.StepClockRequest{})
	if err != nil {
		return err
	}
	// The guest read its clock at some moment of the round trip.
	doubt := time.Since(sent) / 2
	behind := sent.Add(doubt).Sub(time.Unix(0, reply.UnixNanos))
	if behind.Abs() < doubt+50*time.Millisecond {
		return nil
	}
	_, err = call(ctx, g, g.agent.StepClock, &api.StepClockRequest{Nanos: int64(behind)})
	return err
}
