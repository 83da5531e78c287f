// Package api is the protocol between the host and the guest's agent, and all that the two share.
//
// One virtio-serial port carries a yamux session. Only the host opens streams. The first carries
// ttrpc; each later one carries bytes, and gets its meaning from a request that names its number.
package api

import (
	"io"
	"net"
	"time"

	"github.com/hashicorp/yamux"
)

// ShareDir is where the guest mounts the share.
const ShareDir = "/run/share"

// WarmUp may come before the session, whose frames start with a zero. With an OCI configuration and a
// newline after it, it has the agent get ready to be saved as a template. Its mounts without a source are scratch paths.
// The agent echoes it when it is.
const WarmUp = 'W'

// WarmUpRoot is where the agent then has its own root, for that configuration to use.
const WarmUpRoot = "/run/warm/root"

// WarmUpWithoutDisk is an annotation of that configuration. It leaves the scratch disk unread, since each VM from the
// template brings its own.
const WarmUpWithoutDisk = "without-disk"

// SessionConfig returns the settings for either end of the session.
func SessionConfig() *yamux.Config {
	c := yamux.DefaultConfig()
	c.LogOutput = io.Discard
	// A VM can stand still for any length of time and then carry on, so the session has no timeouts
	// of its own. Each call has one.
	c.EnableKeepAlive = false
	c.StreamOpenTimeout = 0
	c.StreamCloseTimeout = 0
	c.ConnectionWriteTimeout = 100 * 365 * 24 * time.Hour
	return c
}

// Stream gives a yamux stream, whose own Close ends only the writing half, the methods of a TCP connection.
type Stream struct{ *yamux.Stream }

var _ net.Conn = Stream{}

// CloseWrite sends end-of-file.
func (s Stream) CloseWrite() error { return s.Stream.Close() }

// Close interrupts reads and writes, and sends end-of-file without waiting for the peer to take it.
func (s Stream) Close() error {
	err := s.SetDeadline(time.Unix(1, 0))
	go s.Stream.Close() // It cannot fail, and it returns when the session ends at the latest.
	return err
}
