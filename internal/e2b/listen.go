package e2b

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/net/netutil"
)

// Listener is an address at which the API may be served.
type Listener struct {
	net.Listener
	tls *tls.Config
}

// Listen refuses an address beyond loopback unless it is given a certificate.
func Listen(address, certFile, keyFile string) (*Listener, error) {
	at, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("cannot listen at %q: %w; write an address like 127.0.0.1:8787", address, err)
	}
	l := &Listener{}
	if certFile != "" {
		certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			return nil, fmt.Errorf("load the certificate %s and its key %s: %w", certFile, keyFile, err)
		}
		l.tls = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	} else if !at.IP.IsLoopback() {
		return nil, fmt.Errorf("%s is beyond loopback, where the key must not travel in the clear; add --tls-cert and --tls-key, or listen at 127.0.0.1:%d", address, at.Port)
	}
	tcp, err := net.ListenTCP("tcp", at)
	if err != nil {
		return nil, err
	}
	l.Listener = netutil.LimitListener(tcp, maxConnections)
	return l, nil
}

// URL is what a client is given.
func (l *Listener) URL() string {
	if l.tls != nil {
		return "https://" + l.Addr().String()
	}
	return "http://" + l.Addr().String()
}

// Rules returns the egress rules that cover every way to the listener.
func (l *Listener) Rules() ([]string, error) {
	at := l.Addr().(*net.TCPAddr).AddrPort()
	addresses := []netip.Addr{at.Addr()}
	if at.Addr().Unmap().IsUnspecified() {
		all, err := net.InterfaceAddrs()
		if err != nil {
			return nil, fmt.Errorf("list the host's addresses: %w", err)
		}
		addresses = nil
		for _, a := range all {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				addresses = append(addresses, prefix.Addr())
			}
		}
	}
	rules := []string{fmt.Sprint("localhost:", at.Port())}
	for _, a := range addresses {
		rules = append(rules, netip.AddrPortFrom(a.Unmap().WithZone(""), at.Port()).String())
	}
	return rules, nil
}
