package gateway

import (
	"context"
	"net/netip"
	"time"

	"github.com/agentbox/agentbox/internal/network/gateway/names"
	"github.com/agentbox/agentbox/internal/network/gateway/netstack"
	"github.com/agentbox/agentbox/policy"
)

// The ports on which a connection must always say which host it is for.
const (
	portHTTP  = 80
	portHTTPS = 443
)

// LoopbackAddr is the address by which the guest reaches the loopback of the
// container's network namespace, on the ports of [policy.Policy.LoopbackPorts].
var LoopbackAddr = netip.MustParseAddr("192.0.0.1")

// handleTCP serves a connection that the guest starts. Returning without having
// accepted it resets it.
func (g *Gateway) handleTCP(attempt *netstack.Attempt) {
	request := g.newRequest(policy.TCP, attempt.To)
	// Before the check, so that a drain either waits for it or is seen by it.
	defer g.deliveries.add(KindConnect, request)()
	if g.draining.Err() != nil {
		g.observe(KindConnect, refusal(request, reasonExited), nil)
		return
	}
	if !g.outbound.acquire() {
		g.observe(KindConnect, g.outbound.exceeded(request, "connections"), nil)
		return
	}
	defer g.outbound.release()

	switch {
	case request.Addr == LoopbackAddr:
		request.Name, _ = policy.ParseName("localhost")
		request.Addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		g.serveOpaque(g.ctx, attempt, g.decide(request))
		return
	case request.Port == names.Port:
		ctx, cancel := g.untilDraining(g.ctx, 0)
		defer cancel()
		_ = g.accept(ctx, attempt, func(ctx context.Context, guest guestConn) { g.serveDNSStream(ctx, guest) })
		return
	}

	lookup, cancel := g.untilDraining(g.ctx, 0)
	g.renew(lookup, request.Addr)
	cancel()
	result := g.judgeAddress(request)
	isWeb := request.Port == portHTTP || request.Port == portHTTPS
	_, standsIn := g.standsFor(request.Addr)
	undecided := standsIn || result.Ask
	if undecided && !isWeb {
		result = g.askBeforeHandshake(attempt, request, result.request.Name)
		request = result.request
		request.Name = policy.Name{}
	}
	// Where a name led to the address, a 403 can say what a reset cannot.
	explain := request.Port == portHTTP && result.request.Name.IsValid()
	if read := explain || isWeb && (result.Permits() || undecided) || g.mustRead(result); !read {
		g.serveOpaque(g.ctx, attempt, result)
		return
	}
	if err := g.accept(g.ctx, attempt, func(ctx context.Context, guest guestConn) { g.serveSniffed(ctx, guest, request) }); err != nil {
		g.observe(KindConnect, result, err)
	}
}

// accept completes the guest's handshake and calls serve, with a context that
// also ends soon after the guest resets the connection.
func (g *Gateway) accept(ctx context.Context, attempt *netstack.Attempt, serve func(context.Context, guestConn)) error {
	guest, err := attempt.Accept()
	if err != nil {
		return err
	}
	defer guest.Close()
	defer context.AfterFunc(ctx, guest.Reset)()
	ctx, cancel := context.WithCancel(context.WithValue(ctx, guestKey{}, guest))
	defer cancel()
	defer guest.OnReset(func() { time.AfterFunc(resetGrace, cancel) })()
	serve(ctx, guestConn{guest, g.draining})
	return nil
}

// serveOpaque relays a connection, if it is allowed, without reading it. The far
// end is dialled first, so that a closed port looks closed to the guest.
func (g *Gateway) serveOpaque(ctx context.Context, attempt *netstack.Attempt, result ruling) {
	if !result.Permits() {
		g.observe(KindConnect, result, nil)
		return
	}
	ctx, release := g.trackGrant(ctx, grant{kind: KindConnect, request: result.request})
	defer release()
	dialling, cancel := g.untilDraining(ctx, 0) // the guest has sent nothing yet
	server, err := g.connect(dialling, result)
	cancel()
	g.observe(KindConnect, result, err)
	if err != nil {
		return
	}
	if g.accept(ctx, attempt, func(ctx context.Context, guest guestConn) { relay(ctx, g.draining, guest, server) }) != nil {
		reset(server)
	}
}
