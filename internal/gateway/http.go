package gateway

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"

	"github.com/agentbox/agentbox/internal/gateway/httprelay"
	"github.com/agentbox/agentbox/policy"
)

// httpConn is one connection of the guest's whose requests are read.
type httpConn struct {
	g       *Gateway
	request policy.Request // where the guest connected to
	// upstream makes the connections to that address, at the first request that
	// is allowed.
	upstream func(*http.Request) *http.Transport
}

// serveHTTP checks the Host of every request on a connection to port 80.
func (g *Gateway) serveHTTP(ctx context.Context, guest net.Conn, request policy.Request) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	// Without TLS nothing says which version the server speaks, except that the
	// guest chose it.
	var (
		once      sync.Once
		transport *http.Transport
	)
	c := &httpConn{g: g, request: request, upstream: func(r *http.Request) *http.Transport {
		once.Do(func() {
			transport = g.newTransport(ctx, request)
			transport.Protocols.SetHTTP1(r.ProtoMajor == 1)
			transport.Protocols.SetUnencryptedHTTP2(r.ProtoMajor == 2)
		})
		return transport
	}}
	httprelay.Serve(ctx, guest, c)
}

// newTransport returns a transport whose connections all go to the address of
// request, and last no longer than ctx.
func (g *Gateway) newTransport(ctx context.Context, request policy.Request) *http.Transport {
	return &http.Transport{
		Protocols:              new(http.Protocols),
		DisableCompression:     true,
		MaxResponseHeaderBytes: 1 << 20,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			conn, err := g.dial(ctx, "tcp", destination(request))
			if err != nil {
				return nil, err
			}
			return closeWith(ctx, conn), nil
		},
	}
}

func (c *httpConn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	result := c.g.judgeClaim(r.Context(), c.request, httprelay.Host(r))
	if r.Method == http.MethodConnect {
		result.Decision = policy.Decision{Reason: "CONNECT would open a tunnel that cannot be checked"}
	}
	if c.g.requests.acquire() {
		defer c.g.requests.release()
	} else {
		result.Decision = c.g.requests.exceeded("HTTP requests in progress")
	}
	if !result.Permits() {
		c.g.observe(KindHTTP, result, nil)
		httprelay.Refuse(w, r, http.StatusForbidden, fmt.Sprintf("agentbox denied %s: %s", result.request, result.Decision))
		return
	}
	upstream := httprelay.Upstream{Scheme: "http", Host: destination(c.request).String(), Transport: c.upstream(r), Buffers: &buffers}
	upstream.Forward(w, r, func(_ int, err error) { c.g.observe(KindHTTP, result, err) })
}

// scopedConn is a connection that is closed when a context ends.
type scopedConn struct {
	net.Conn
	stop func() bool
}

func closeWith(ctx context.Context, conn net.Conn) net.Conn {
	return &scopedConn{conn, context.AfterFunc(ctx, func() { _ = conn.Close() })}
}

func (c *scopedConn) Close() error {
	c.stop()
	return c.Conn.Close()
}

func (c *scopedConn) CloseWrite() error {
	closeWrite(c.Conn)
	return nil
}
