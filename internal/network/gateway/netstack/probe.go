package netstack

import (
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

const (
	probeInterval = 15 * time.Second
	// probeCount is high because a paused guest answers nothing. The probes are
	// there to draw a reset from a guest that has forgotten the connection.
	probeCount = 1 << 20
)

// OnReset arranges for f, which must not block, to be called if the connection
// fails. That tells a peer that has gone from one that has only finished
// sending, even while nothing reads or writes.
func (c *Conn) OnReset(f func()) (stop func()) {
	_ = c.ep.SetSockOpt(new(tcpip.KeepaliveIdleOption(probeInterval))) // TCP accepts any value of these
	_ = c.ep.SetSockOpt(new(tcpip.KeepaliveIntervalOption(probeInterval)))
	_ = c.ep.SetSockOptInt(tcpip.KeepaliveCountOption, probeCount)
	c.ep.SocketOptions().SetKeepAlive(true)

	entry := waiter.NewFunctionEntry(waiter.EventErr, func(waiter.EventMask) {
		if c.failed() {
			f()
		}
	})
	c.events.EventRegister(&entry)
	if c.failed() {
		f()
	}
	return func() { c.events.EventUnregister(&entry) }
}

// HungUp reports whether the peer has finished sending, even if data is yet to be
// read, and whether the connection has ended. This end must not have been closed.
func (c *Conn) HungUp() (finished, ended bool) {
	state := tcp.EndpointState(c.ep.State())
	return state != tcp.StateEstablished, state != tcp.StateEstablished && state != tcp.StateCloseWait
}

func (c *Conn) failed() bool { return tcp.EndpointState(c.ep.State()) == tcp.StateError }
