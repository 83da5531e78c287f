package gateway

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/agentbox/agentbox/internal/network/gateway/clienthello"
	"github.com/agentbox/agentbox/policy"
)

// helloTimeout is how long the guest may take to say which host it wants.
const helloTimeout = 30 * time.Second

// accessDenied is a TLS record that holds the fatal alert of that name.
var accessDenied = []byte{21, 3, 3, 0, 2, 2, 49}

// serveSniffed serves a connection by what its first bytes say. Nothing is dialled
// until the host that it names has passed.
func (g *Gateway) serveSniffed(ctx context.Context, conn guestConn, request policy.Request) {
	_ = conn.SetReadDeadline(time.Now().Add(helloTimeout))
	serverName, hello, err := clienthello.Read(conn)
	_ = conn.SetReadDeadline(time.Time{})
	guest, isTLS := &replayConn{guestConn: conn, unread: hello}, !errors.Is(err, clienthello.ErrNotTLS)

	var result ruling
	switch {
	case len(hello) == 0:
		if result = g.judgeAddress(request); result.Ask {
			g.observe(KindConnect, result.deniedSince(errors.New("its client named no host to ask about")), nil)
		}
		return
	case isTLS && err != nil:
		result = refusal(request, "%s", clienthello.ErrMalformed)
	case serverName == "" && request.Port != portHTTP && request.Port != portHTTPS:
		result = g.judgeAddress(request)
	case !isTLS && request.Port == portHTTP:
		result = g.judgeClaim(ctx, request, serverName) // Each request is asked about by itself.
	default:
		result = g.ask(ctx, request, func(r policy.Request) ruling { return g.judgeClaim(ctx, r, serverName) })
	}

	judged := result.Decision
	var handling policy.Handling
	handling, result.Decision = g.policy.Load().Handle(result.request, judged, isTLS)
	switch handling {
	case policy.ReadHTTP:
		g.serveHTTP(ctx, guest, request)
	case policy.Refuse:
		if !judged.Permits() && serverName == "" && (err == nil || !isTLS) && result.Rule == "" {
			result.Reason = "there is no TLS server name, and " + result.Reason
		}
		g.observe(KindConnect, result, nil)
		refuseTLS(conn)
	case policy.InterceptTLS:
		g.interceptTLS(ctx, guest, result)
	case policy.Relay:
		g.passThrough(ctx, guest, result)
	}
}

func (g *Gateway) passThrough(ctx context.Context, guest *replayConn, allowed ruling) {
	ctx, release := g.trackGrant(ctx, grant{kind: KindConnect, request: allowed.request})
	defer release()
	server, err := g.connect(ctx, allowed)
	g.observe(KindConnect, allowed, err)
	if err != nil {
		guest.Reset()
		return
	}
	relay(ctx, g.draining, guest, server)
}

// refuseTLS sends an alert, and waits a moment for the guest to close: closing
// on unread data would send a reset, which can overtake the alert.
func refuseTLS(guest guestConn) {
	_, _ = guest.Write(accessDenied) // the first bytes of a connection never wait
	_ = guest.CloseWrite()
	_ = guest.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.Copy(io.Discard, guest)
}

// replayConn is a connection with the bytes that were sniffed put back.
type replayConn struct {
	guestConn
	unread []byte
}

func (c *replayConn) Read(b []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(b)
	}
	n := copy(b, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
