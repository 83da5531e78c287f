package api

import (
	"encoding/binary"
	"io"
)

// WholeFrames returns a connection that passes each of yamux's frames on in one write. yamux writes a frame's header
// and its body apart, and each write to the port costs the guest an exit or an interrupt.
func WholeFrames(conn io.ReadWriteCloser) io.ReadWriteCloser {
	return &wholeFrames{ReadWriteCloser: conn}
}

// wholeFrames relies on yamux's writing from one goroutine.
type wholeFrames struct {
	io.ReadWriteCloser
	// pending has a header whose body is to come.
	pending []byte
}

func (c *wholeFrames) Write(b []byte) (int, error) {
	const headerSize, typeAt, typeData, lengthAt, smallBody = 12, 1, 0, 8, 16 << 10
	if len(c.pending) > 0 {
		c.pending = append(c.pending, b...)
		frame := c.pending
		c.pending = frame[:0]
		if _, err := c.ReadWriteCloser.Write(frame); err != nil {
			return 0, err
		}
		return len(b), nil
	}
	// A large body is not worth copying. Nor is it ever taken for a header, as it is longer than one.
	if len(b) == headerSize && b[typeAt] == typeData {
		if size := binary.BigEndian.Uint32(b[lengthAt:]); size > 0 && size <= smallBody {
			c.pending = append(c.pending, b...)
			return len(b), nil
		}
	}
	return c.ReadWriteCloser.Write(b)
}
