package jailed

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

type zeros struct{}

func (zeros) Read(b []byte) (int, error) {
	clear(b)
	return len(b), nil
}

// uploader returns a function that posts size bytes through intercepted TLS, after the commands of a push.
func (l *lab) uploader(http2 bool) func(path string, size int64) (seconds float64) {
	server := &http.Server{
		Handler:   http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, must(io.Copy(io.Discard, r.Body))) }),
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{*must(l.public.Issue("ok.test"))}},
	}
	listener := l.listen(serverIP + ":443")
	go func() { _ = server.ServeTLS(listener, "", "") }()
	l.t.Cleanup(func() { _ = server.Close() })
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(l.cfg.CA.PEM())
	transport := &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: http2,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			conn, err := l.connect(serverIP + ":443")
			if err != nil {
				return nil, err
			}
			return conn, conn.SetDeadline(time.Time{})
		},
	}
	l.t.Cleanup(transport.CloseIdleConnections)
	client := &http.Client{Transport: transport, Timeout: 10 * patience}
	command := strings.Repeat("1", 40) + " " + strings.Repeat("2", 40) + " refs/heads/a"
	commands := fmt.Sprintf("%04x%s0000", len(command)+4, command)
	return func(path string, size int64) float64 {
		began := time.Now()
		response, err := client.Post("https://ok.test"+path, "", io.LimitReader(io.MultiReader(strings.NewReader(commands), zeros{}), size))
		check(err)
		defer response.Body.Close()
		if got := string(must(io.ReadAll(response.Body))); got != fmt.Sprint(size) {
			l.t.Fatalf("the server got %s bytes of %d", got, size)
		}
		return time.Since(began).Seconds()
	}
}

var withBodyRules = []string{"egress.allow-private=ok.test", "secrets=ours", "secrets.exclusive=true", "git.push=ok.test/app:*"}

// BenchmarkPushMemory measures by how much a push of 1 GiB takes the jailed gateway's peak above its size before.
func BenchmarkPushMemory(b *testing.B) {
	const promisedMiB = 16
	for version, http2 := range map[string]bool{"http1": false, "http2": true} {
		b.Run(version, func(b *testing.B) {
			l := newLab(b, "", withBodyRules...)
			upload, pid := l.uploader(http2), gatewayPid(b)
			mib := func(field string) float64 {
				_, value, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))), field+":")
				var kib float64
				must(fmt.Sscan(value, &kib))
				return kib / 1024
			}
			upload("/app/git-upload-pack", 1) // which pages in the code for TLS and HTTP
			before := mib("VmRSS")
			for b.Loop() {
				upload("/app/git-receive-pack", 1<<30)
			}
			l.wantEvent("allow push")
			added := mib("VmHWM") - before
			b.ReportMetric(added, "added-MiB")
			if added > promisedMiB {
				b.Errorf("the push added %.1f MiB, and the promise is %d", added, promisedMiB)
			}
		})
	}
}

// BenchmarkUpload compares, in turns, the speed of a push and of a body that no rule reads with that of the same
// upload through a gateway that intercepts TLS but has no rule for bodies.
func BenchmarkUpload(b *testing.B) {
	const size = 32 << 20
	without, with := newLab(b, "", withBodyRules[:2]...).uploader(true), newLab(b, "", withBodyRules...).uploader(true)
	ratios := map[string][]float64{}
	for b.Loop() {
		for unit, path := range map[string]string{"unread-x-without": "/app/git-upload-pack", "push-x-without": "/app/git-receive-pack"} {
			ratios[unit] = append(ratios[unit], without(path, size)/with(path, size))
		}
	}
	for unit, all := range ratios {
		b.ReportMetric(slices.Sorted(slices.Values(all))[len(all)/2], unit)
	}
}
