package gateway

import (
	"context"
	"net/netip"

	"github.com/agentbox/agentbox/internal/gateway/names"
	"github.com/agentbox/agentbox/internal/gateway/netstack"
	"github.com/agentbox/agentbox/policy"
)

// The ports on which a connection must say which host it is for.
const (
	portHTTP  = 80
	portHTTPS = 443
)

// handleTCP serves a connection that the guest starts. Returning without having
// accepted it resets it.
func (g *Gateway) handleTCP(attempt *netstack.Attempt) {
	request := g.newRequest(policy.TCP, attempt.To)
	if !g.outbound.acquire() {
		g.observe(KindConnect, ruling{request, g.outbound.exceeded("connections")}, nil)
		return
	}
	defer g.outbound.release()

	if request.Port == names.Port {
		_ = accept(g.ctx, attempt, func(ctx context.Context, guest *netstack.Conn) { g.serveDNSStream(ctx, guest) })
		return
	}

	var err error
	result := g.judgeAddress(g.ctx, request)
	switch {
	case request.Port == portHTTP && (result.Permits() || result.request.Name.IsValid()):
		// Where a name led to the address, a 403 can say what a reset cannot.
		err = accept(g.ctx, attempt, func(ctx context.Context, guest *netstack.Conn) { g.serveHTTP(ctx, guest, request) })
	case !result.Permits():
		g.observe(KindConnect, result, nil)
	case request.Port == portHTTPS:
		err = accept(g.ctx, attempt, func(ctx context.Context, guest *netstack.Conn) { g.serveTLS(ctx, guest, request) })
	default:
		g.serveOpaque(g.ctx, attempt, result)
	}
	if err != nil {
		g.observe(KindConnect, result, err)
	}
}

// accept completes the guest's handshake and calls serve, with a context that
// also ends if the guest resets the connection.
func accept(ctx context.Context, attempt *netstack.Attempt, serve func(context.Context, *netstack.Conn)) error {
	guest, err := attempt.Accept()
	if err != nil {
		return err
	}
	defer guest.Close()
	defer context.AfterFunc(ctx, guest.Reset)()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer guest.OnReset(cancel)()
	serve(ctx, guest)
	return nil
}

// serveOpaque relays an allowed connection without reading it. The far end is
// dialled first, so that a closed port looks closed to the guest.
func (g *Gateway) serveOpaque(ctx context.Context, attempt *netstack.Attempt, allowed ruling) {
	server, err := g.dial(ctx, "tcp", destination(allowed.request))
	g.observe(KindConnect, allowed, err)
	if err != nil {
		return
	}
	if accept(ctx, attempt, func(ctx context.Context, guest *netstack.Conn) { relay(ctx, guest, server) }) != nil {
		reset(server)
	}
}

func destination(r policy.Request) netip.AddrPort { return netip.AddrPortFrom(r.Addr, r.Port) }
