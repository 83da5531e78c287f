package e2b

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"

	"github.com/agentbox/agentbox/internal/e2b/envd"
)

// proxy passes a call on to an HTTP server in a sandbox, WebSockets included.
func (s *server) proxy(w http.ResponseWriter, r *http.Request, id string, port uint16) {
	s.use(w, r, id, func(w http.ResponseWriter, r *http.Request) {
		sandbox := session(r.Context())
		proxy := &httputil.ReverseProxy{
			Rewrite: func(p *httputil.ProxyRequest) {
				p.Out.URL.Scheme, p.Out.URL.Host = "http", "sandbox"
				// The guest must not learn what lets a caller in. A header with any other value is the server's own business.
				for name, values := range p.Out.Header {
					for _, value := range values {
						if s.key.is(value) || s.key.isToken(value, forSandbox, id) {
							p.Out.Header.Del(name)
						}
					}
				}
				p.Out.Header.Del(envd.TrafficTokenHeader)
			},
			Transport: &http.Transport{
				DialContext: func(context.Context, string, string) (net.Conn, error) {
					conn, err := sandbox.Socket.Dial(port)
					if err != nil {
						return nil, err
					}
					return conn, nil
				},
				DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeader,
			},
			FlushInterval: -1,
			ErrorLog:      log.New(io.Discard, "", 0),
			ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
				_ = writeJSON(w, http.StatusBadGateway, problem{http.StatusBadGateway, fmt.Sprintf("no HTTP server answered on port %d of the sandbox: %.300s", port, err.Error())})
			},
		}
		proxy.ServeHTTP(w, r)
	})
}
