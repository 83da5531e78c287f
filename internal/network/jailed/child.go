package jailed

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"net/netip"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/agentbox/agentbox/internal/host/jail"
	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/policy"
)

// This file is what runs in the jail. It trusts the shim.

// fdChannel is the gateway's end of the channel.
const fdChannel = 3

// Main never returns if this process was started as a gateway, and does nothing otherwise.
func Main() { jail.Main(processName, runGateway) }

// child is the gateway's process, and the gateway's Host.
type child struct {
	shim    *channel
	gateway *gateway.Gateway
	ctx     context.Context // ends with the channel
	calls   sync.WaitGroup

	wakeMu  sync.Mutex
	woken   time.Time // when the shim last said that the guest runs
	wakeDue bool
}

func runGateway() error {
	conn, err := connOf(os.NewFile(fdChannel, "channel"), nil)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	c := &child{shim: newChannel(conn.(*net.UnixConn), math.MaxUint32, true), ctx: ctx}
	err = c.shim.serve(c.handle)
	cancel()
	c.calls.Wait()
	if err != nil || c.gateway == nil {
		return err
	}
	return c.gateway.Close()
}

func (c *child) handle(m message) error {
	if m.Op == opStart {
		return c.start(m)
	}
	// Not in turn, since the gateway may need replies from the shim to carry the call out.
	c.calls.Go(func() {
		result, err := c.perform(m)
		c.shim.reply(m, result, nil, err)
	})
	return nil
}

func (c *child) start(m message) error {
	var s settings
	err := json.Unmarshal(m.Body, &s)
	cfg := gateway.Config{
		HostNetwork: s.HostNetwork, Roots: s.Roots, Secrets: secret.NewRemoteVault(s.Placeholders, c.fetchSecret), Host: c,
		InNamespace: func(f func() error) error { return f() }, DialGuestLoopback: c.dialGuest, Wake: c.wake, Observe: c.observe, Ask: c.ask,
	}
	if cfg.NIC, err = connOf(m.socket, err); err != nil {
		return err
	}
	if cfg.Policy, err = policy.UnmarshalNetwork(s.Policy); err != nil {
		return err
	}
	if s.CA != nil {
		if cfg.CA, err = secret.ImportCA(s.CA, s.CAKey); err != nil {
			return err
		}
	}
	if s.Proxy != "" {
		if cfg.Network.Proxy, err = url.Parse(s.Proxy); err != nil {
			return errBadProxy
		}
	}
	c.gateway, err = gateway.New(cfg)
	return err
}

func (c *child) perform(m message) (result any, err error) {
	g := c.gateway
	switch m.Op {
	case opSetPolicy:
		return withBody(m, func(data []byte) (any, error) {
			p, err := policy.UnmarshalNetwork(data)
			if err == nil {
				g.SetPolicy(p)
			}
			return nil, err
		})
	case opSetNetwork:
		return withBody(m, func(n gateway.Network) (any, error) { g.SetNetwork(n); return nil, nil })
	case opSetListeners:
		return withBody(m, func(l []gateway.Listener) (any, error) { g.SetListeners(l); return nil, nil })
	case opReplug:
		nic, err := connOf(m.socket, nil)
		if err == nil {
			g.Replug(nic)
		}
		return nil, err
	case opInUse:
		return g.InUse(), nil
	case opDrain:
		g.Drain(c.ctx)
		return nil, nil
	}
	return nil, fmt.Errorf("unknown call %q", m.Op)
}

// withBody calls f with the body of m.
func withBody[T any](m message, f func(T) (any, error)) (any, error) {
	var body T
	if json.Unmarshal(m.Body, &body) != nil {
		return nil, fmt.Errorf("the call %s is malformed", m.Op)
	}
	return f(body)
}

// observe returns once the event is on its way, so that it is logged even if this process is then killed.
func (c *child) observe(e gateway.Event) {
	_ = c.shim.send(message{Op: opEvent}, encodeEvent(e), nil) // If it fails, the channel ends, and so does this process.
}

func (c *child) fetchSecret(ctx context.Context, name string) (string, error) {
	var value []byte
	_, err := c.shim.call(ctx, opSecret, name, nil, &value)
	return string(value), err
}

func (c *child) dialGuest(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
	return connOf(c.shim.call(ctx, opDialGuest, to, nil, nil))
}

// wakeInterval is how long the guest is taken to be running after the shim has said so.
const wakeInterval = 10 * time.Millisecond

// wake is called for each piece of inbound data, which is too often to ask the shim. What it lets through
// without asking is followed by a call, in case the guest has just been suspended.
func (c *child) wake(ctx context.Context) error {
	c.wakeMu.Lock()
	recent := time.Since(c.woken) < wakeInterval
	if recent && !c.wakeDue {
		c.wakeDue = true
		time.AfterFunc(wakeInterval, c.wakeLate)
	}
	c.wakeMu.Unlock()
	if recent {
		return nil
	}
	return c.wakeNow(ctx)
}

func (c *child) wakeLate() {
	c.wakeMu.Lock()
	c.wakeDue = false
	c.wakeMu.Unlock()
	_ = c.wakeNow(c.ctx) // The next piece of data finds the same error.
}

func (c *child) wakeNow(ctx context.Context) error {
	if _, err := c.shim.call(ctx, opWake, nil, nil, nil); err != nil {
		return err
	}
	c.wakeMu.Lock()
	defer c.wakeMu.Unlock()
	c.woken = time.Now()
	return nil
}

func (c *child) Listen(l gateway.Listener) (*os.File, error) {
	socket, err := c.shim.call(c.ctx, opListen, l, nil, nil)
	if err == nil && socket == nil {
		err = errNoSocket
	}
	return socket, err
}

func (c *child) NodeAddrs() (addrs []netip.Addr, err error) {
	_, err = c.shim.call(c.ctx, opNodeAddrs, nil, nil, &addrs)
	return addrs, err
}

func (c *child) LookUp(ctx context.Context, name policy.Name, qtype uint16) (*dns.Msg, error) {
	var packed []byte
	if _, err := c.shim.call(ctx, opLookUp, question{name.String(), qtype}, nil, &packed); err != nil {
		return nil, err
	}
	reply := new(dns.Msg)
	return reply, reply.Unpack(packed)
}

func (c *child) ProxyAddrs(ctx context.Context) (addrs []netip.Addr, err error) {
	_, err = c.shim.call(ctx, opProxyAddrs, nil, nil, &addrs)
	return addrs, err
}

func (c *child) DialProxy(ctx context.Context, addr netip.Addr) (net.Conn, error) {
	return connOf(c.shim.call(ctx, opDialProxy, addr, nil, nil))
}
