package sandbox

import (
	"encoding/binary"
	"errors"
	"io"
)

var errPing = errors.New("the guest broke the protocol by sending a ping")

// noPings passes on a yamux session's frames, and fails at the first ping. yamux answers each from a
// new goroutine, so a guest that pings and never reads could fill the host's memory. The agent sends none.
type noPings struct {
	io.ReadWriteCloser
	header [12]byte
	// filled is how much of a header has been seen, and body how much of a frame's data is still to come.
	filled int
	body   uint32
}

func (c *noPings) Read(b []byte) (int, error) {
	const typeAt, lengthAt, typeData, typePing = 1, 8, 0, 2
	n, err := c.ReadWriteCloser.Read(b)
	for rest := b[:n]; len(rest) > 0; {
		skipped := min(c.body, uint32(len(rest)))
		c.body -= skipped
		copied := copy(c.header[c.filled:], rest[skipped:])
		rest = rest[int(skipped)+copied:]
		if c.filled += copied; c.filled < len(c.header) {
			continue
		}
		switch c.filled = 0; c.header[typeAt] {
		case typeData:
			c.body = binary.BigEndian.Uint32(c.header[lengthAt:])
		case typePing:
			return 0, errPing
		}
	}
	return n, err
}
