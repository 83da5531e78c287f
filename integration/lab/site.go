package lab

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
)

// Site is a web server with an address of its own. It speaks HTTP on ports 80 and 9999 and HTTPS on
// 443, and remembers what reached it.
type Site struct {
	Addr   netip.Addr
	server *http.Server

	mu          sync.Mutex
	connections map[int]int
	requests    []string
}

// NewSite starts a site and points the names at it. With a nil handler it answers "hello from HOST".
func (w *World) NewSite(r Range, handler http.Handler, names ...string) (*Site, error) {
	addr, err := w.newAddress(r)
	if err != nil {
		return nil, err
	}
	s := &Site{Addr: addr, connections: map[int]int{}}
	s.server = &http.Server{
		TLSConfig: w.CA.ServerConfig(),
		ErrorLog:  log.New(io.Discard, "", 0),
		Handler: http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
			s.mu.Lock()
			s.requests = append(s.requests, r.Host+r.URL.Path)
			s.mu.Unlock()
			if handler == nil {
				fmt.Fprintln(reply, "hello from", r.Host)
			} else {
				handler.ServeHTTP(reply, r)
			}
		}),
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateNew {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.connections[conn.LocalAddr().(*net.TCPAddr).Port]++
			}
		},
	}
	s.server.TLSConfig.NextProtos = []string{"h2", "http/1.1"}
	for _, port := range []uint16{80, 443, 9999} {
		l, err := w.Listen(addr, port)
		if err != nil {
			s.Close()
			return nil, err
		}
		go func() {
			if port == 443 {
				_ = s.server.ServeTLS(l, "", "")
			} else {
				_ = s.server.Serve(l)
			}
		}()
	}
	for _, name := range names {
		w.SetName(name, addr)
	}
	return s, nil
}

// Connections returns how many connections the site has accepted on the ports, or on any if none is named.
func (s *Site) Connections(ports ...int) (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for port, n := range s.connections {
		if len(ports) == 0 || slices.Contains(ports, port) {
			count += n
		}
	}
	return count
}

// Requests returns the host and path of each request so far.
func (s *Site) Requests() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// Close stops the site.
func (s *Site) Close() { s.server.Close() }
