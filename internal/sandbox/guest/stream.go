package guest

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"

	"github.com/agentbox/agentbox/agent/api"
)

// maxLingering bounds the streams that only the host has closed. yamux keeps each, with whatever the guest
// sends on it, until the guest closes it too.
const maxLingering = 64

// Stream is a byte stream to the agent.
type Stream interface {
	net.Conn
	CloseWrite() error
	// StreamID is the number by which requests name it.
	StreamID() uint32
}

// Session carries the streams to an agent.
type Session interface {
	OpenStream() (Stream, error)
	// NumStreams counts those that either side has not closed.
	NumStreams() int
	IsClosed() bool
	Close() error
}

// muxSession is a Session on the VM's port. Its first stream carries the requests.
type muxSession struct {
	*yamux.Session
	rpc *ttrpc.Client
}

func (s *muxSession) OpenStream() (Stream, error) {
	opened, err := s.Session.OpenStream()
	if err != nil {
		return nil, err
	}
	return api.Stream{Stream: opened}, nil
}

func (s *muxSession) Close() error {
	err := s.Session.Close()
	if s.rpc != nil {
		s.rpc.Close()
	}
	return err
}

// OpenStream opens a stream, which a request must then put to use. [Guest.Hangup] should follow its Close.
func (g *Guest) OpenStream(ctx context.Context) (Stream, error) {
	return await(ctx, g, func(s Stream) { s.Close() }, func(ctx context.Context) (Stream, error) {
		if err := g.awaitClosedStreams(ctx); err != nil {
			return nil, err
		}
		g.openMu.Lock()
		defer g.openMu.Unlock()
		opened, err := g.conn.session.OpenStream()
		if err != nil {
			return nil, err
		}
		g.streams.Add(1)
		return &countedStream{Stream: opened, release: sync.OnceFunc(func() { g.streams.Add(-1) })}, nil
	})
}

// ReleasesOutput reports whether the agent lets go of a process's output stream when it has sent the end of it, so
// that no Hangup need follow.
func (g *Guest) ReleasesOutput() bool { return g.Ready() && g.conn.current }

func (g *Guest) awaitClosedStreams(ctx context.Context) error {
	for g.conn.session.NumStreams()-int(g.streams.Load()) > maxLingering {
		time.Sleep(20 * time.Millisecond)
		if ctx.Err() != nil || g.life.Err() != nil {
			return errors.New("the guest does not close its streams")
		}
	}
	return nil
}

type countedStream struct {
	Stream
	release func()
}

func (s *countedStream) Close() error {
	s.release()
	return s.Stream.Close()
}
