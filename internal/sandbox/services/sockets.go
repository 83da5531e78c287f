package services

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/workspace/share"
)

// Relays connects clients in the guest to the host's sockets that their containers are granted.
type Relays struct {
	sandbox *sandbox.Sandbox
	guest   *guest.Guest
	log     func(audit.Record)
	// open has a token for each connection. refusing has one for each refusal that is on its way.
	open, refusing chan struct{}
	// sending has a token for each connection on which the guest has not finished sending.
	sending *semaphore.Weighted
	workers sync.WaitGroup
	// connected ends when the guest is cut off from the host's sockets.
	connected  context.Context
	disconnect context.CancelFunc

	mu     sync.Mutex
	grants map[uint32]*grant
}

// grant is a container's sockets, by their paths in it.
type grant struct {
	sockets map[string]*share.Source
	// life ends when the container has exited.
	life context.Context
	end  context.CancelFunc
}

// NewRelays serves a guest from now on.
func NewRelays(s *sandbox.Sandbox, g *guest.Guest, log func(audit.Record)) *Relays {
	r := &Relays{
		sandbox: s, guest: g, log: log, grants: map[uint32]*grant{}, sending: semaphore.NewWeighted(api.MaxSocketClients),
		open: make(chan struct{}, api.MaxSocketClients), refusing: make(chan struct{}, api.MaxSocketClients),
	}
	r.connected, r.disconnect = context.WithCancel(g.Life())
	g.Subscribe(guest.Events{SocketClient: r.accept})
	return r
}

// Grant gives a container its sockets.
func (r *Relays) Grant(container uint32, sockets map[string]*share.Source) {
	g := &grant{sockets: sockets}
	g.life, g.end = context.WithCancel(r.connected)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.grants[container] = g
}

// Revoke ends a container's connections, once they have delivered what it sent.
func (r *Relays) Revoke(container uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.grants[container]; g != nil {
		g.end()
		delete(r.grants, container)
	}
}

// InUse reports whether a connection is open.
func (r *Relays) InUse() bool { return len(r.open) > 0 }

// Drain returns once the guest has finished sending on every connection, or ctx has ended.
func (r *Relays) Drain(ctx context.Context) {
	_ = r.sending.Acquire(ctx, api.MaxSocketClients) // It keeps them, so that no other starts.
}

// Disconnect ends every connection.
func (r *Relays) Disconnect() { r.disconnect() }

// Wait returns once the connections have ended. The VM must be gone.
func (r *Relays) Wait() { r.workers.Wait() }

// spawn runs work with one of the tokens, if there is one.
func (r *Relays) spawn(tokens chan struct{}, work func()) bool {
	select {
	case tokens <- struct{}{}:
		r.workers.Go(func() {
			defer func() { <-tokens }()
			work()
		})
		return true
	default:
		return false
	}
}

func (r *Relays) accept(container uint32, path string, client uint32) {
	refuse := func() {
		_ = background(r.sandbox, r.guest, "refuse the client of a socket", func(ctx context.Context) error { return r.guest.Relay(ctx, 0, client) })
	}
	r.mu.Lock()
	g := r.grants[container]
	r.mu.Unlock()
	if g == nil || g.sockets[path] == nil {
		r.spawn(r.refusing, refuse)
		return
	}
	source := g.sockets[path]
	connect := func() {
		if err := r.connect(g.life, source, client); err != nil {
			r.record(source, err)
			refuse()
		}
	}
	if !r.spawn(r.open, connect) {
		r.record(source, errors.New("too many connections are open"))
		r.spawn(r.refusing, refuse)
	}
}

// connect returns an error if the connection is not made, and otherwise once it has ended.
func (r *Relays) connect(life context.Context, source *share.Source, client uint32) error {
	if life.Err() != nil || !r.sending.TryAcquire(1) {
		return errors.New("the container has exited")
	}
	sent := sync.OnceFunc(func() { r.sending.Release(1) })
	defer sent()
	conn, err := source.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	r.record(source, nil)
	stream, err := r.sandbox.Connect(life, func(stream uint32) error { return r.guest.Relay(life, stream, client) })
	if err == nil {
		r.relay(life, stream, conn, sent)
	}
	return nil
}

// relay copies until both directions have ended. It calls sent when the one from the guest has. Errors are how connections end.
func (r *Relays) relay(life context.Context, stream *sandbox.Stream, conn *net.UnixConn, sent func()) {
	ctx, cancel := context.WithCancel(r.connected)
	defer cancel()
	defer stream.Close()
	context.AfterFunc(ctx, func() {
		conn.Close()
		stream.Close()
	})
	// What a container sent before its exit has a while to arrive. Nobody is left to read an answer.
	defer context.AfterFunc(life, func() {
		late := time.AfterFunc(sandbox.DrainTimeout, cancel)
		<-ctx.Done()
		late.Stop()
	})()

	var toGuest sync.WaitGroup
	defer toGuest.Wait()
	answered := make(chan struct{})
	toGuest.Go(func() {
		defer close(answered)
		_, _ = io.Copy(stream, struct{ io.Reader }{conn})
		_ = stream.CloseWrite()
	})
	_, _ = io.Copy(struct{ io.Writer }{conn}, stream)
	_ = conn.CloseWrite()
	sent()
	select {
	case <-answered:
	case <-life.Done():
		cancel()
	}
}

func (r *Relays) record(source *share.Source, err error) {
	record := audit.Record{
		Source: audit.Host, Kind: audit.KindFile, Workspace: filepath.Dir(source.Path), Path: filepath.Base(source.Path),
		Action: audit.ActionConnect, Outcome: audit.Relayed,
	}
	if err != nil {
		record.Outcome, record.Error = audit.Refused, err.Error()
	}
	r.log(record)
}
