package jailed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/policy"
)

// This file is all that the shim does for a gateway. It takes the gateway to be in the guest's hands.

const (
	// maxCalls bounds the gateway's calls in progress, and so its relayed connections. It is more than the
	// gateway's own limits add up to.
	maxCalls = 8192
	// dialTimeout bounds a call that makes a connection.
	dialTimeout = 30 * time.Second
)

// services is the state of the calls that the shim is serving.
type services struct {
	ctx           context.Context // ends when the gateway is closed
	cancel        context.CancelFunc
	draining      context.Context
	startDraining context.CancelFunc

	slots   chan struct{}
	calls   sync.WaitGroup
	proxies sync.RWMutex // read-locked by each relayed connection to the proxy
	// listenMu is held until the shim has closed its copy of a socket, which keeps the port taken.
	listenMu sync.Mutex
	pairs    pairMaker

	questions questions
}

func (s *services) init() {
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.draining, s.startDraining = context.WithCancel(context.Background())
	s.slots = make(chan struct{}, maxCalls)
	s.questions.withdraw, s.questions.allowedOnce = map[uint64]context.CancelFunc{}, map[policy.Name]bool{}
}

// awaitProxies waits until the connections to the proxy have been delivered, or the gateway is closed.
func (s *services) awaitProxies() {
	s.proxies.Lock()
	defer s.proxies.Unlock()
}

func (s *services) wait() {
	s.cancel()
	s.calls.Wait()
	s.pairs.close()
}

// handle takes a message from the gateway. An error means that it broke the protocol.
func (g *Gateway) handle(m message) error {
	var serve func(message)
	switch m.Op {
	case opEvent:
		return g.observe(m)
	case opAsk:
		return g.ask(m)
	case opWithdraw:
		g.services.questions.cancel(m.ID)
		return nil
	case opSecret:
		serve = answer(g, g.secretValue)
	case opLookUp:
		serve = answer(g, g.lookUp)
	case opNodeAddrs:
		serve = answer(g, func(struct{}) (any, error) { return g.host.NodeAddrs() })
	case opProxyAddrs:
		serve = answer(g, func(struct{}) (any, error) { return g.host.ProxyAddrs(g.services.ctx) })
	case opWake:
		serve = answer(g, g.wake)
	case opListen:
		serve = g.listen
	case opDialGuest:
		serve = func(m message) { g.relay(m, g.dialGuest) }
	case opDialProxy:
		serve = g.relayProxy
	default:
		return fmt.Errorf("it made the unknown call %+.20q", m.Op)
	}
	if len(m.Body) > maxText {
		return fmt.Errorf("its call %s has %d bytes", m.Op, len(m.Body))
	}
	select {
	case g.services.slots <- struct{}{}:
	default:
		g.channel.reply(m, nil, nil, fmt.Errorf("the gateway has reached its limit of %d calls in progress", maxCalls))
		return nil
	}
	g.services.calls.Go(func() {
		defer func() { <-g.services.slots }()
		serve(m)
	})
	return nil
}

func answer[T any](g *Gateway, f func(T) (any, error)) func(message) {
	return func(m message) {
		result, err := withBody(m, f)
		g.channel.reply(m, result, nil, err)
	}
}

func (g *Gateway) observe(m message) error {
	var e event
	if json.Unmarshal(m.Body, &e) != nil {
		return errors.New("an event is malformed")
	}
	decoded, err := e.decode(g.placeholders)
	if err == nil {
		g.cfg.Observe(decoded)
	}
	return err
}

// secretValue goes by the policy in force, so a seal takes setup's secrets away from the gateway too.
func (g *Gateway) secretValue(name string) (any, error) {
	if !slices.ContainsFunc(g.Policy().Secrets(), func(s *policy.Secret) bool { return s.Name == name }) {
		return nil, errors.New("the sandbox does not have it")
	}
	value, err := g.cfg.Secrets.Value(g.services.ctx, name)
	return []byte(value), err
}

func (g *Gateway) lookUp(q question) (any, error) {
	name, err := policy.ParseName(q.Name)
	p := g.Policy()
	if err != nil || !p.PinsPublicNames() || !p.Decide(g.services.questions.lookupOf(name)).Permits() {
		return nil, errors.New("the host's nameservers are not asked about that name")
	}
	reply, err := g.host.LookUp(g.services.ctx, name, q.Type)
	if err != nil {
		return nil, err
	}
	return reply.Pack()
}

func (g *Gateway) wake(struct{}) (any, error) {
	if g.cfg.Wake == nil {
		return nil, nil
	}
	return nil, g.cfg.Wake(g.services.ctx)
}

func (g *Gateway) listen(m message) {
	var l gateway.Listener
	if json.Unmarshal(m.Body, &l) != nil || !l.Addr.IsValid() || l.Addr.Port() == 0 || !g.Policy().DecideInbound(l.Addr.Port()).Permits() {
		g.channel.reply(m, nil, nil, errors.New("the policy does not open that port"))
		return
	}
	g.services.listenMu.Lock()
	defer g.services.listenMu.Unlock()
	socket, err := g.host.Listen(l)
	g.channel.reply(m, nil, socket, err)
	if err == nil {
		_ = socket.Close()
	}
}

func (g *Gateway) dialGuest(ctx context.Context, body []byte) (net.Conn, error) {
	var to netip.AddrPort
	if json.Unmarshal(body, &to) != nil || !to.Addr().IsLoopback() || to.Addr().Zone() != "" || !g.Policy().DecideInbound(to.Port()).Permits() {
		return nil, errors.New("that is no open port of the guest's loopback")
	}
	return g.cfg.DialGuestLoopback(ctx, to)
}

func (g *Gateway) relayProxy(m message) {
	g.services.proxies.RLock()
	defer g.services.proxies.RUnlock()
	g.relay(m, func(ctx context.Context, body []byte) (net.Conn, error) {
		var addr netip.Addr
		if json.Unmarshal(body, &addr) != nil || !g.hasNetwork.Load() {
			return nil, errors.New("the container has no way to the proxy")
		}
		return g.host.DialProxy(ctx, addr)
	})
}

// relay makes a connection for the gateway, and carries it. The gateway is never given a socket of the host's
// network namespace, which it could disconnect and then connect to anything there.
func (g *Gateway) relay(m message, dial func(ctx context.Context, body []byte) (net.Conn, error)) {
	s := &g.services
	ctx, cancel := context.WithTimeout(s.ctx, dialTimeout)
	far, err := dial(ctx, m.Body)
	cancel()
	if err != nil {
		g.channel.reply(m, nil, nil, err)
		return
	}
	near, theirs, err := s.pairs.make()
	g.channel.reply(m, nil, theirs, err)
	if err != nil {
		_ = far.Close()
		return
	}
	_ = theirs.Close()
	if m.Op == opDialGuest {
		gateway.Bridge(s.ctx, s.draining, far, near)
	} else {
		gateway.Bridge(s.ctx, s.draining, near, far)
	}
}
