package agent

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/yamux"

	"github.com/agentbox/agentbox/agent/api"
)

// streams holds the byte streams that the host has opened.
type streams struct {
	mu      sync.Mutex
	arrived sync.Cond
	newest  uint32
	open    map[uint32]*stream
	// detached is set in a fork, for the streams of the host that saved it.
	detached atomic.Bool
}

type stream struct {
	api.Stream
	all     *streams
	isStdio atomic.Bool
	// hungUp is done once the host has hung the stream up.
	hungUp context.Context
	hangUp context.CancelFunc
}

func acceptStreams(session *yamux.Session) *streams {
	s := &streams{open: map[uint32]*stream{}}
	s.arrived.L = &s.mu
	go func() {
		for {
			accepted, err := session.AcceptStream()
			if err != nil {
				return // The session has ended.
			}
			st := &stream{Stream: api.Stream{Stream: accepted}, all: s}
			st.hungUp, st.hangUp = context.WithCancel(context.Background())
			s.mu.Lock()
			s.newest = accepted.StreamID()
			s.open[s.newest] = st
			s.mu.Unlock()
			s.arrived.Broadcast()
		}
	}()
	return s
}

// get returns a stream by number. A request can overtake the acceptance of the stream that it names.
// The host opens streams one at a time, so they arrive in order.
func (s *streams) get(id uint32) (*stream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.newest < id {
		s.arrived.Wait()
	}
	if st := s.open[id]; st != nil {
		return st, nil
	}
	return nil, fmt.Errorf("stream %d is closed", id)
}

// detach hangs up all streams but those of processes.
func (s *streams) detach() {
	s.detached.Store(true)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.open {
		if !st.isStdio.Load() {
			st.hangUp()
		}
	}
}

func (s *stream) isDetached() bool { return s.all.detached.Load() }

// closeOnHangup ties the life of c to that of the stream.
func (s *stream) closeOnHangup(c io.Closer) {
	context.AfterFunc(s.hungUp, func() { c.Close() })
}

func (a *agent) Hangup(_ context.Context, r *api.HangupRequest) (*empty, error) {
	st, err := a.streams.Load().get(r.Stream)
	if err != nil {
		return nil, err
	}
	st.release()
	return &empty{}, st.Close()
}

// release forgets the stream, and closes what it was joined to.
func (s *stream) release() {
	s.all.mu.Lock()
	delete(s.all.open, s.StreamID())
	s.all.mu.Unlock()
	s.hangUp()
}

func (a *agent) Dial(ctx context.Context, r *api.DialRequest) (*empty, error) {
	st, err := a.streams.Load().get(r.Stream)
	if err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", r.Address)
	if err != nil {
		return nil, err
	}
	st.closeOnHangup(conn)
	go relay(st, conn, st.CloseWrite)
	go relay(conn, st, conn.(*net.TCPConn).CloseWrite)
	return &empty{}, nil
}

// relay copies until either side ends. Errors are how streams end, so there is none to report.
func relay(to io.Writer, from io.Reader, done func() error) {
	// The wrappers keep io.Copy from trying splice and sendfile, which a stream cannot use.
	_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
	_ = done()
}
