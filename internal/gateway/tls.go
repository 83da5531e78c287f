package gateway

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/agentbox/agentbox/internal/gateway/clienthello"
	"github.com/agentbox/agentbox/internal/gateway/netstack"
	"github.com/agentbox/agentbox/policy"
)

// helloTimeout is how long the guest may take to say which host it wants.
const helloTimeout = 30 * time.Second

// accessDenied is a TLS record that holds the fatal alert of that name.
var accessDenied = []byte{21, 3, 3, 0, 2, 2, 49}

// serveTLS checks the server name of a connection to port 443. Nothing is
// dialled until it has passed.
func (g *Gateway) serveTLS(ctx context.Context, guest *netstack.Conn, request policy.Request) {
	_ = guest.SetReadDeadline(time.Now().Add(helloTimeout))
	serverName, hello, err := clienthello.Read(guest)
	_ = guest.SetReadDeadline(time.Time{})

	var result ruling
	switch {
	case len(hello) == 0:
		return
	case err == nil || errors.Is(err, clienthello.ErrNotTLS):
		result = g.judgeClaim(ctx, request, serverName)
		if serverName == "" && !result.Permits() && result.Rule == "" {
			result.Reason = "there is no TLS server name, and " + result.Reason
		}
	default:
		result = ruling{request, policy.Decision{Reason: clienthello.ErrMalformed.Error()}}
	}
	if !result.Permits() {
		g.observe(KindConnect, result, nil)
		refuseTLS(guest)
		return
	}

	server, err := g.dial(ctx, "tcp", destination(request))
	g.observe(KindConnect, result, err)
	if err != nil {
		guest.Reset()
		return
	}
	relay(ctx, &replayConn{Conn: guest, unread: hello}, server)
}

// refuseTLS sends an alert, and waits a moment for the guest to close: closing
// on unread data would send a reset, which can overtake the alert.
func refuseTLS(guest *netstack.Conn) {
	_ = guest.SetDeadline(time.Now().Add(time.Second))
	_, _ = guest.Write(accessDenied)
	_ = guest.CloseWrite()
	_, _ = io.Copy(io.Discard, guest)
}

// replayConn is a connection with the bytes that were sniffed put back.
type replayConn struct {
	*netstack.Conn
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
