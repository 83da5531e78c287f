package sandbox

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"sync"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/audit"
)

// relays are the connections from the guest to the host's granted sockets.
type relays struct {
	// open has a token for each connection. pending has one for each refusal that is on its way.
	open, pending chan struct{}
	workers       sync.WaitGroup
}

func newRelays() *relays {
	return &relays{open: make(chan struct{}, api.MaxSocketClients), pending: make(chan struct{}, api.MaxSocketClients)}
}

// spawn runs work with one of the tokens, if there is one.
func (r *relays) spawn(tokens chan struct{}, work func()) bool {
	select {
	case tokens <- struct{}{}:
		r.workers.Go(func() { defer func() { <-tokens }(); work() })
		return true
	default:
		return false
	}
}

// guestSockets describes the granted sockets, so that those users can connect who could on the host.
func (f *Files) guestSockets() (all []*api.Socket, err error) {
	for path, source := range f.sockets {
		info, err := source.Stat()
		if err != nil {
			return nil, err
		}
		all = append(all, &api.Socket{Path: path, Mode: uint32(info.Mode), Uid: info.Uid, Gid: info.Gid})
	}
	return all, nil
}

// relaySocket does not block.
func (s *Sandbox) relaySocket(client *api.SocketClient) {
	g := s.guest
	refuse := func() { _ = tell(unhurried(g.life), g, g.agent.Relay, &api.RelayRequest{Client: client.GetClient()}) } // The guest need not exist.
	s.mu.Lock()
	c := s.containers[client.GetContainer()]
	s.mu.Unlock()
	if c == nil || c.files.sockets[client.GetPath()] == nil {
		s.relays.spawn(s.relays.pending, refuse)
		return
	}
	source := c.files.sockets[client.GetPath()]
	note := func(err error) {
		r := audit.Record{
			Source: audit.Host, Kind: audit.KindFile, Workspace: filepath.Dir(source.Path), Path: filepath.Base(source.Path),
			Action: audit.ActionConnect, Outcome: audit.Relayed,
		}
		if err != nil {
			r.Outcome, r.Error = audit.Refused, err.Error()
		}
		s.audit.Add(r)
	}
	if !s.relays.spawn(s.relays.open, func() {
		conn, err := source.Dial()
		if note(err); err != nil {
			refuse()
			return
		}
		defer conn.Close()
		g.relay(c.life, client.GetClient(), conn)
	}) {
		note(errors.New("too many connections are open"))
		s.relays.spawn(s.relays.pending, refuse)
	}
}

// relay joins a client in the guest to a connection, until both directions have ended or ctx does.
func (g *guest) relay(ctx context.Context, client uint32, conn *net.UnixConn) {
	st, err := g.openStream(ctx)
	if err != nil {
		return
	}
	defer st.Close()
	defer context.AfterFunc(ctx, func() { conn.Close(); st.Close() })()
	if tell(ctx, g, g.agent.Relay, &api.RelayRequest{Client: client, Stream: st.id()}) != nil {
		return
	}
	// Errors are how connections end.
	var toGuest sync.WaitGroup
	toGuest.Go(func() { _, _ = io.Copy(st, struct{ io.Reader }{conn}); _ = st.CloseWrite() })
	_, _ = io.Copy(struct{ io.Writer }{conn}, st)
	_ = conn.CloseWrite()
	toGuest.Wait()
}
