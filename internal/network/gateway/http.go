package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/agentbox/agentbox/internal/network/gateway/httprelay"
	"github.com/agentbox/agentbox/policy"
)

// httpConn is one connection of the guest's whose requests are read.
type httpConn struct {
	g *Gateway
	// request is where the guest connected to. Under TLS it has the name for
	// which the server is verified.
	request   policy.Request
	upstreams *upstreams
	// onAllowed, if not nil, is told of each request before it is forwarded.
	onAllowed func(ruling)
	used      atomic.Bool // a request has been read
	// allowedOnce is the host that a person has allowed for this connection.
	allowedOnce atomic.Pointer[policy.Request]
}

func (g *Gateway) newHTTPConn(ctx context.Context, request policy.Request, verify *tls.Config) *httpConn {
	return &httpConn{g: g, request: request, upstreams: g.newUpstreams(ctx, verify)}
}

// serveHTTP judges each request on a connection without TLS.
func (g *Gateway) serveHTTP(ctx context.Context, guest net.Conn, request policy.Request) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c := g.newHTTPConn(ctx, request, nil)
	defer c.upstreams.close()

	// The connection lasts only while the host of its first allowed request does.
	var once sync.Once
	release := func() {}
	defer func() { release() }()
	c.onAllowed = func(allowed ruling) {
		once.Do(func() {
			var granted context.Context
			request = allowed.request
			request.Method, request.Path = "", ""
			granted, release = g.trackGrant(ctx, grant{kind: KindConnect, request: request, inspected: true})
			context.AfterFunc(granted, cancel)
		})
	}
	httprelay.Serve(ctx, guest, c)
	if !c.used.Load() {
		g.observe(KindConnect, refusal(g.judgeAddress(c.request).request, "what the guest sent is not HTTP"), nil)
	}
}

func (c *httpConn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.used.Store(true)
	request := c.request
	request.Method, request.Path = r.Method, httprelay.Path(r)

	// Before it is judged, which may take a lookup and so a socket.
	if !c.g.requests.acquire() {
		request.Name, _ = claimedName(httprelay.Host(r))
		result := c.g.requests.exceeded(request, "HTTP requests in progress")
		if r.ProtoMajor == 2 {
			// An answer would hold the request for as long as the guest left it
			// unread, on every stream of every connection.
			c.g.observe(KindHTTP, result, nil)
			panic(http.ErrAbortHandler)
		}
		c.deny(w, r, result)
		return
	}
	defer c.g.requests.release()

	result := c.judgeAsking(r, request)
	if !result.Permits() {
		c.deny(w, r, result)
		return
	}
	if c.onAllowed != nil {
		c.onAllowed(result)
	}
	body, ok := c.judgeBody(w, r, result)
	defer body.held.Close()
	if ok {
		c.forward(w, r, body.allowed, body)
	}
}

func (c *httpConn) judge(r *http.Request, request policy.Request) ruling {
	host := httprelay.Host(r)
	var result ruling
	if name, ok := claimedName(host); c.upstreams.isTLS && ok && name == request.Name {
		result = c.g.decide(request) // the name was checked at the handshake
	} else {
		result = c.g.judgeClaim(r.Context(), request, host)
		if result.Permits() && c.upstreams.isTLS {
			return refusal(result.request, "the Host header differs from the TLS server name, %s", request.Host())
		}
	}
	if result.Permits() && slices.ContainsFunc(overrides(r, result.request), func(o policy.Request) bool { return !c.g.decide(o).Permits() }) {
		return refusal(result.request, "a header overrides its method or path with one that is not allowed")
	}
	if result.Permits() {
		return c.g.checkHead(r, result)
	}
	return result
}

func (c *httpConn) deny(w http.ResponseWriter, r *http.Request, result ruling) {
	c.g.observe(KindHTTP, result, nil)
	httprelay.Refuse(w, r, http.StatusForbidden, fmt.Sprintf("agentbox denied %s: %s", result.request, result.Decision))
}

func (c *httpConn) forward(w http.ResponseWriter, r *http.Request, result ruling, body judgedBody) {
	g := c.g
	secrets, err := c.swapSecrets(r, result)
	if err != nil {
		// The cause names the host's files and commands, so only the log has it.
		g.observe(KindHTTP, result, err)
		httprelay.Refuse(w, r, http.StatusBadGateway, "agentbox: the host could not read a secret; its log says why")
		return
	}
	ctx, release := g.trackGrant(r.Context(), grant{kind: KindHTTP, request: result.request, inspected: true, secrets: secrets})
	defer release()
	if ctx.Err() != nil {
		panic(http.ErrAbortHandler)
	}
	for _, s := range secrets {
		e := result.event(KindSecret)
		e.Secret = s.Name
		g.cfg.Observe(e)
	}

	ctx, upload, stop := g.followUpload(ctx, r)
	defer stop()
	upstream, ctx := c.upstreams.choose(ctx, r, result)
	upstream.Transport = body.transport(g, r, upstream.Transport)
	upstream.OnTunnelEnd = upload.noteTunnelEnd
	upstream.Forward(w, r.WithContext(ctx), func(status int, err error) {
		upload.noteAnswer(status)
		e := result.event(KindHTTP)
		e.Status = status
		if !errors.Is(err, context.Canceled) {
			e.Err = err
		}
		g.cfg.Observe(e)
	})
}

// swapSecrets puts into r the secrets that it may carry, and returns those used.
func (c *httpConn) swapSecrets(r *http.Request, allowed ruling) ([]*policy.Secret, error) {
	others := overrides(r, allowed.request)
	if !c.upstreams.isTLS || echoes(allowed.request) || slices.ContainsFunc(others, echoes) {
		return nil, nil
	}
	secrets := c.g.policy.Load().SecretsFor(allowed.request)
	for _, overridden := range others {
		also := c.g.policy.Load().SecretsFor(overridden)
		secrets = slices.DeleteFunc(secrets, func(s *policy.Secret) bool { return !hasSecret(also, s) })
	}
	// Not the request's context: a client that gives up must not spoil the run of
	// a command that others wait for.
	return c.g.cfg.Secrets.Swap(c.g.ctx, r.Header, secrets)
}
