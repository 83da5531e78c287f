// Package e2b serves E2B's API over a [fleet.Fleet]: the REST calls, the Connect services and files of each
// sandbox, and a proxy to its ports. It keeps no state. docs/api.md says what is served.
package e2b

import (
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/e2b/envd"
	"github.com/agentbox/agentbox/internal/fleet"
)

const (
	// envdVersion is what the SDK turns its features on by.
	envdVersion = "0.6.4"

	maxConnections = 4096
	maxHeader      = 64 << 10
	maxJSON        = 1 << 20
	maxMessage     = 4 << 20
	maxUpload      = 16 << 30
	headerTimeout  = 10 * time.Second
	bodyTimeout    = 30 * time.Second
	idleTimeout    = 10 * time.Minute
	// keepaliveInterval is well within the five minutes for which Node waits for more of a body.
	keepaliveInterval = 30 * time.Second
)

type server struct {
	fleet *fleet.Fleet
	key   Key
	// rest is behind the key, and sandbox behind a sandbox's token.
	rest, sandbox, volume http.Handler
}

func newServer(f *fleet.Fleet, key Key) *server {
	s := &server{fleet: f, key: key}
	s.rest, s.sandbox, s.volume = s.restRoutes(), s.sandboxRoutes(), s.volumeRoutes()
	return s
}

// Serve returns once ctx has ended, and all calls with it. Commands go on running.
func Serve(ctx context.Context, l *Listener, f *fleet.Fleet, key Key, warn func(error)) error {
	var calls sync.RWMutex
	s := newServer(f, key)
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			calls.RLock()
			defer calls.RUnlock()
			if ctx.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			s.ServeHTTP(w, r)
		}),
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeader, TLSConfig: l.tls,
		BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: log.New(warnings(warn), "", 0),
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	var err error
	if l.tls != nil {
		err = server.ServeTLS(l, "", "")
	} else {
		err = server.Serve(l)
	}
	if !errors.Is(err, http.ErrServerClosed) {
		return errors.Join(err, server.Close())
	}
	calls.Lock()
	defer calls.Unlock()
	return nil
}

type warnings func(error)

func (w warnings) Write(line []byte) (int, error) {
	w(errors.New(strings.TrimSpace(string(line))))
	return len(line), nil
}

// ServeHTTP is the one place where a call is let in.
func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id, port, err := target(r)
	hasKey := s.key.is(r.Header.Get(envd.KeyHeader))
	switch {
	case err != nil:
	case id != "" && port != envd.Port:
		if err = errNoToken; hasKey || s.key.isToken(r.Header.Get(envd.TrafficTokenHeader), forPorts, id) {
			s.proxy(w, r, id, port)
			return
		}
	case id != "" && (hasKey || s.key.isToken(r.Header.Get(envd.TokenHeader), forSandbox, id)):
		s.inSandbox(w, r, id)
		return
	case r.URL.Path == "/files" && r.URL.Query().Has("signature"):
		if id, err = s.signedFor(r); err == nil {
			s.inSandbox(w, r, id)
			return
		}
	case id != "":
		err = errNoToken
	case strings.HasPrefix(r.URL.Path, volumePrefix):
		volume, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, volumePrefix), "/")
		token, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		if err = errNoKey; hasKey || s.key.isToken(token, forVolume, volume) {
			s.volume.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), volumeKey{}, volume)))
			return
		}
	case hasKey:
		s.rest.ServeHTTP(w, r)
		return
	default:
		err = errNoKey
	}
	// Go would wait for the rest of a body, from someone who has no right to send one.
	w.Header().Set("Connection", "close")
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(headerTimeout)) // Both protocols have deadlines.
	writeError(w, r, err)
}

// target returns the sandbox that a call is for, if any, by its headers or by a host name such as 8000-ID.localhost.
func target(r *http.Request) (id string, port uint16, err error) {
	id, text := r.Header.Get(envd.SandboxHeader), r.Header.Get(envd.PortHeader)
	if id == "" {
		label, _, _ := strings.Cut(strings.ToLower(r.Host), ".")
		if text, id, _ = strings.Cut(label, "-"); !fleet.IsID(id) {
			return "", 0, nil
		}
	}
	if text == "" {
		return id, envd.Port, nil
	}
	n, err := strconv.ParseUint(text, 10, 16)
	if err != nil || n == 0 {
		return "", 0, invalidf("%.20q is not a port", text)
	}
	return id, uint16(n), nil
}

type sessionKey struct{}

// session returns that of a call that has passed through inSandbox.
func session(ctx context.Context) *fleet.Session { return ctx.Value(sessionKey{}).(*fleet.Session) }

// use has a call served in a running sandbox. If that stops, the call ends, even if its client is not reading or sending.
func (s *server) use(w http.ResponseWriter, r *http.Request, id string, serve http.HandlerFunc) {
	session, err := s.fleet.Use(r.Context(), id)
	if err != nil {
		writeError(w, r, err)
		return
	}
	defer session.Close()
	served, watched := make(chan struct{}), make(chan struct{})
	defer func() { close(served); <-watched }()
	go func() {
		defer close(watched)
		select {
		case <-session.Context.Done():
		case <-served:
			return
		}
		select {
		case <-time.After(headerTimeout):
			control := http.NewResponseController(w)
			_, _ = control.SetReadDeadline(time.Now()), control.SetWriteDeadline(time.Now()) // Both protocols have deadlines.
		case <-served:
		}
	}()
	serve(w, r.WithContext(context.WithValue(session.Context, sessionKey{}, session)))
}

func (s *server) inSandbox(w http.ResponseWriter, r *http.Request, id string) {
	s.use(w, r, id, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/files" {
			session(r.Context()).User = r.URL.Query().Get("username")
		} else {
			session(r.Context()).User, _, _ = r.BasicAuth()
		}
		s.sandbox.ServeHTTP(w, r)
	})
}
