package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// forwards makes ports of the guest's loopback lead to the gateway, and so to the loopback of a
// network namespace that the container shares with another on the host.
type forwards struct {
	mu   sync.Mutex
	open map[string][]net.Listener // by target
}

// set takes the complete list of targets. Each is served on its own port.
func (f *forwards) set(targets []string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for target, listeners := range f.open {
		if !slices.Contains(targets, target) {
			for _, l := range listeners {
				l.Close()
			}
			delete(f.open, target)
		}
	}
	for _, target := range targets {
		if err := f.add(target); err != nil {
			return fmt.Errorf("forward a port of localhost: %w", err)
		}
	}
	return nil
}

func (f *forwards) add(target string) error {
	to, err := netip.ParseAddrPort(target)
	if err != nil || f.open[target] != nil {
		return err
	}
	for _, host := range []string{"127.0.0.1", "[::1]"} {
		l, err := net.Listen("tcp", fmt.Sprintf("%s:%d", host, to.Port()))
		if err != nil && f.open[target] == nil { // A sysctl may have turned IPv6 off.
			return err
		}
		if err == nil {
			f.open[target] = append(f.open[target], l)
			go forwardAll(l, target)
		}
	}
	return nil
}

func forwardAll(l net.Listener, target string) {
	for {
		client, err := l.Accept()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				warn("forward a port of localhost", err)
			}
			return
		}
		go forward(client.(*net.TCPConn), target)
	}
}

func forward(client *net.TCPConn, target string) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		_ = client.SetLinger(0) // A reset is the nearest thing to a refusal.
		return
	}
	defer server.Close()
	var sending sync.WaitGroup
	sending.Go(func() { relay(server, client, server.(*net.TCPConn).CloseWrite) })
	relay(client, server, client.CloseWrite)
	sending.Wait()
}
