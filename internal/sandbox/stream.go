package sandbox

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/agentbox/agentbox/agent/api"
)

// maxLingering bounds the streams that only the host has closed. yamux keeps each, with whatever the guest
// sends on it, until the guest closes it too.
const maxLingering = 64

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
		for g.session.NumStreams()-int(g.streams.Load()) > maxLingering {
			if time.Sleep(20 * time.Millisecond); ctx.Err() != nil || g.life.Err() != nil {
				return nil, errors.New("the guest does not close its streams")
			}
		}
		opened, err := g.session.OpenStream()
		if err != nil {
			return nil, err
		}
		g.streams.Add(1)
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

func (s *stream) Read(b []byte) (int, error) {
	n, err := s.Stream.Read(b)
	if n > 0 {
		s.guest.used.Store(true)
	}
	return n, err
}

func (s *stream) Write(b []byte) (int, error) {
	s.guest.used.Store(true)
	if err := s.guest.wake(s.guest.life, "there was input for it"); err != nil {
		return 0, err
	}
	return s.Stream.Write(b)
}

func (s *stream) Close() error {
	s.hangUp.Do(func() {
		s.guest.streams.Add(-1)
		// A failure here means that the VM, and the other end with it, is on its way out.
		go tell(unhurried(context.Background()), s.guest, s.guest.agent.Hangup, &api.HangupRequest{Stream: s.id()}) //nolint:errcheck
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
