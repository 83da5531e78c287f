package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox/control"
)

const (
	maxPublished = 64
	// maxConnections is for each port. More wait their turn.
	maxConnections = 256
	dialTimeout    = 30 * time.Second
)

// published are the ports of the host's loopback that lead to the guest's. The shim relays their bytes unread.
type published struct {
	// open counts the connections.
	open    atomic.Int32
	workers sync.WaitGroup

	mu     sync.Mutex
	ports  []control.Port
	closed bool
	// closers end the listeners and their connections.
	closers []func()
}

// Published lists the ports that Publish has opened.
func (n *Network) Published() []control.Port {
	n.published.mu.Lock()
	defer n.published.mu.Unlock()
	return slices.Clone(n.published.ports)
}

// Publish makes a port of the host's loopback, or any free one for 0, lead to the guest until the network ends.
func (n *Network) Publish(port control.Port) (control.Port, error) {
	if err := n.config.Policy().CheckPublish(port.Guest); err != nil {
		return port, err
	}
	p := &n.published
	p.mu.Lock()
	defer p.mu.Unlock()
	switch i := slices.IndexFunc(p.ports, func(has control.Port) bool { return has == port || port.Host == 0 && has.Guest == port.Guest }); {
	case p.closed:
		return port, control.ErrNotRunning
	case i >= 0:
		return p.ports[i], nil
	case len(p.ports) == maxPublished:
		return port, fmt.Errorf("a sandbox can have at most %d ports published", maxPublished)
	}
	listener, err := net.Listen("tcp4", port.Address())
	if errors.Is(err, unix.EADDRINUSE) {
		return port, fmt.Errorf("%s is in use on the host; choose another port with HOST:%d, or any free one with 0:%[2]d", port.Address(), port.Guest)
	} else if err != nil {
		return port, err
	}
	port.Host = uint16(listener.Addr().(*net.TCPAddr).Port)
	ctx, cancel := context.WithCancel(context.Background())
	p.ports, p.closers = append(p.ports, port), append(p.closers, func() { cancel(); listener.Close() })
	n.config.Log(audit.Record{
		Source: audit.Host, Kind: audit.KindConnect, Verdict: audit.Allow, Inbound: true, Host: "127.0.0.1", Port: port.Guest,
		Reason: "published on " + port.Address(),
	})
	p.workers.Go(func() { n.acceptAll(ctx, listener, port.Guest) })
	return port, nil
}

func (n *Network) acceptAll(ctx context.Context, listener net.Listener, port uint16) {
	slots := make(chan struct{}, maxConnections)
	for ctx.Err() == nil {
		slots <- struct{}{}
		peer, err := listener.Accept()
		if err != nil {
			<-slots
			if !errors.Is(err, net.ErrClosed) {
				time.Sleep(100 * time.Millisecond) // Out of descriptors.
			}
			continue
		}
		n.published.workers.Go(func() {
			defer func() { <-slots }()
			defer peer.Close()
			if n.Relay(ctx, port, peer, func() {}) != nil {
				_ = peer.(*net.TCPConn).SetLinger(0) // A reset is the nearest thing to a refusal.
			}
		})
	}
}

// Relay connects to a port of the guest's loopback, calls connected, and then joins it to peer until they end.
func (n *Network) Relay(ctx context.Context, port uint16, peer net.Conn, connected func()) error {
	if err := n.config.Policy().CheckPublish(port); err != nil {
		return err
	}
	guest, err := n.dialPublished(ctx, port)
	if err != nil {
		return fmt.Errorf("connect to port %d in the sandbox: %w", port, err)
	}
	n.published.open.Add(1)
	defer n.published.open.Add(-1)
	connected()
	relay(ctx, peer, guest)
	return nil
}

// dialPublished tries both families, since a server that is told "localhost" may listen on either.
func (n *Network) dialPublished(ctx context.Context, port uint16) (conn net.Conn, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		if conn, err = n.dialGuestLoopback(ctx, netip.AddrPortFrom(addr, port)); err == nil {
			break
		}
	}
	return conn, err
}

// relay copies until both directions have ended, one has failed, or ctx ends.
func relay(ctx context.Context, a, b net.Conn) {
	end := func() {
		for _, conn := range []net.Conn{a, b} {
			_ = conn.SetDeadline(time.Now()) // Closing a stream to the guest does not end a read of it.
			conn.Close()
		}
	}
	defer end()
	defer context.AfterFunc(ctx, end)()
	pass := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil || to.(interface{ CloseWrite() error }).CloseWrite() != nil {
			end()
		}
	}
	var back sync.WaitGroup
	back.Go(func() { pass(a, b) })
	pass(b, a)
	back.Wait()
}

func (p *published) close() {
	p.mu.Lock()
	closers := p.closers
	p.closed, p.ports, p.closers = true, nil, nil
	p.mu.Unlock()
	for _, end := range closers {
		end()
	}
}
