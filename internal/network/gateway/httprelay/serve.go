// Package httprelay reads HTTP requests from one connection and passes them to
// one server, changing as little as it can. It knows nothing of policy.
//
// Every request is parsed and written anew, so the server cannot find a request
// in the stream that the caller was not shown.
package httprelay

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
)

// What one connection can make the relay hold.
const (
	maxHeaderBytes = 128 << 10
	maxStreams     = 100
)

// silent drops net/http's complaints, which a guest could cause at will.
var silent = log.New(io.Discard, "", 0)

// Serve calls handler for each HTTP/1 or HTTP/2 request on conn. It closes conn
// when ctx ends, and returns once it is closed and every call has returned.
//
// There are no timeouts: a stream may be silent for as long as its ends agree.
func Serve(ctx context.Context, conn net.Conn, handler http.Handler) {
	client := &clientConn{Conn: conn}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	closed, noteClosed := context.WithCancel(context.Background())
	defer noteClosed()
	var running sync.RWMutex // read-locked by each call of handler
	listener := &oneConn{conn: client, addr: conn.LocalAddr(), done: make(chan struct{})}
	server := &http.Server{
		Protocols:                    new(http.Protocols),
		HTTP2:                        &http.HTTP2Config{MaxConcurrentStreams: maxStreams, MaxReadFrameSize: 64 << 10},
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     silent,
		BaseContext:                  func(net.Listener) context.Context { return ctx },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			running.RLock()
			defer running.RUnlock()
			if ctx.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			// net/http cancels a request when its client stops sending, though some of
			// it may be yet to pass on. Without the server among the context's values,
			// ReverseProxy would end a broken response as if it were whole.
			request, cancel := context.WithCancel(context.WithValue(ctx, http.ServerContextKey, r.Context().Value(http.ServerContextKey)))
			defer cancel()
			gone := context.Background() // a client of HTTP/1 may half-close and wait
			if r.ProtoMajor == 2 {
				gone = closed
				defer context.AfterFunc(r.Context(), func() {
					if !client.ended.Load() {
						cancel() // the client reset this stream
					}
				})()
			}
			handler.ServeHTTP(w, r.WithContext(context.WithValue(context.WithValue(request, clientKey{}, client), goneKey{}, gone)))
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				noteClosed()
			}
			if state == http.StateClosed || state == http.StateHijacked {
				close(listener.done)
			}
		},
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(listener) // it fails when the listener is done

	running.Lock()
	defer running.Unlock()
	_ = conn.Close()
}

type (
	goneKey   struct{}
	clientKey struct{}
)

// ClientGone returns a context that ends when nobody is left to read the response
// to r. The request's own context outlasts it, so that what the client sent can
// still be delivered.
func ClientGone(r *http.Request) context.Context {
	return r.Context().Value(goneKey{}).(context.Context)
}

// clientConn notes when a client's side of the connection ends.
type clientConn struct {
	net.Conn
	ended atomic.Bool
	// probed says that the first byte of the next response has been sent.
	probed atomic.Bool
}

// Probe sends a client of HTTP/1 the byte with which every response starts, and leaves it out of the response to r,
// which must not have begun. The kernel of a client that has gone answers with a reset.
func Probe(r *http.Request) {
	if c := r.Context().Value(clientKey{}).(*clientConn); !c.probed.Swap(true) {
		_, _ = c.Conn.Write([]byte("H")) // If it fails, so does the response.
	}
}

func (c *clientConn) Write(b []byte) (int, error) {
	if len(b) == 0 || !c.probed.Swap(false) {
		return c.Conn.Write(b)
	}
	n, err := c.Conn.Write(b[1:])
	return n + 1, err
}

func (c *clientConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if err != nil {
		c.ended.Store(true)
	}
	return n, err
}

func (c *clientConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return c.Close()
}

// oneConn is a listener that yields one connection, and fails once done is closed.
type oneConn struct {
	conn net.Conn
	addr net.Addr
	done chan struct{}
}

func (l *oneConn) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return l.addr }
