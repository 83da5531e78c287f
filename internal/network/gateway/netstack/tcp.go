package netstack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

var errFull = errors.New("too many connections are open or closing")

// Attempt is a connection that the peer has started and that awaits an answer.
type Attempt struct {
	From, To netip.AddrPort

	stack   *Stack
	request *tcp.ForwarderRequest // nil once answered
	held    *Conn                 // answered by Hold, and not yet accepted
}

func (s *Stack) handleTCP(request *tcp.ForwarderRequest) {
	a := &Attempt{stack: s, request: request}
	a.From, a.To = endpoints(request.ID())
	if s.handlers.enter() {
		defer s.handlers.leave()
		s.cfg.HandleTCP(a)
	}
	if a.request != nil {
		request.Complete(true)
	}
	if a.held != nil {
		a.held.Reset()
		_ = a.held.Close()
	}
}

// Hold completes the handshake, so that the peer does not give up. The connection is still reset unless it is accepted.
func (a *Attempt) Hold() (_ *Conn, err error) {
	a.held, err = a.Accept()
	return a.held, err
}

// Accept completes the handshake. It may be called once.
func (a *Attempt) Accept() (*Conn, error) {
	if held := a.held; held != nil {
		a.held = nil
		return held, nil
	}
	if a.stack.full() {
		return nil, errFull
	}
	events := new(waiter.Queue)
	ep, err := a.request.CreateEndpoint(events)
	if err != nil {
		return nil, fmt.Errorf("accept the guest's connection: %w", toError(err))
	}
	a.request.Complete(false)
	a.request = nil
	return newConn(ep, events), nil
}

// full counts what the stack holds rather than what is open: a peer that never
// reads can keep a closed connection's buffer alive.
func (s *Stack) full() bool { return len(s.stack.RegisteredEndpoints()) >= s.cfg.MaxConns }

// Dial connects to the peer as if from the given address, which must be of the
// same family. If its port is zero or taken, another is used.
func (s *Stack) Dial(ctx context.Context, from, to netip.AddrPort) (*Conn, error) {
	if !s.handlers.enter() {
		return nil, errors.New("the link is down")
	}
	defer s.handlers.leave()
	if s.full() {
		return nil, errFull
	}
	events := new(waiter.Queue)
	ep, err := s.stack.NewEndpoint(tcp.ProtocolNumber, protocolOf(to.Addr()), events)
	if err != nil {
		return nil, toError(err)
	}
	if err := connect(ctx, ep, events, from, to); err != nil {
		ep.Close()
		return nil, fmt.Errorf("connect to %s in the guest: %w", to, err)
	}
	return newConn(ep, events), nil
}

func connect(ctx context.Context, ep tcpip.Endpoint, events *waiter.Queue, from, to netip.AddrPort) error {
	entry, ready := waiter.NewChannelEntry(waiter.WritableEvents)
	events.EventRegister(&entry)
	defer events.EventUnregister(&entry)

	if ep.Bind(tcpip.FullAddress{Addr: stackAddr(from.Addr()), Port: from.Port()}) != nil {
		if err := ep.Bind(tcpip.FullAddress{Addr: stackAddr(from.Addr())}); err != nil {
			return toError(err)
		}
	}
	err := ep.Connect(tcpip.FullAddress{Addr: stackAddr(to.Addr()), Port: to.Port()})
	if _, started := err.(*tcpip.ErrConnectStarted); !started {
		return toError(err)
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-ready:
		return toError(ep.LastError())
	}
}

// Conn is a TCP connection with the peer.
type Conn struct {
	*gonet.TCPConn

	ep     tcpip.Endpoint
	events *waiter.Queue
}

func newConn(ep tcpip.Endpoint, events *waiter.Queue) *Conn {
	return &Conn{TCPConn: gonet.NewTCPConn(events, ep), ep: ep, events: events}
}

// Reset closes the connection so that the peer sees an error rather than the
// end of the stream.
func (c *Conn) Reset() { c.ep.Abort() }
