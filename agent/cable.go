package agent

import (
	"io"
	"sync"
)

// cable joins one of a process's standard streams to a stream of the host's. In a fork that stream is
// gone, which the process must not notice: input waits, and output is dropped, until another is plugged in.
type cable struct {
	mu      sync.Mutex
	plugged sync.Cond
	stream  *stream
	// file is closed when the host hangs up.
	file  io.Closer
	ended bool
}

func newCable(st *stream) *cable {
	c := &cable{}
	c.plugged.L = &c.mu
	c.plug(st)
	return c
}

func (c *cable) plug(st *stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stream = st
	if st.isStdio.Store(true); c.file != nil {
		st.closeOnHangup(c.file)
	}
	if c.ended {
		_ = st.CloseWrite() // It fails only if the host is gone.
	}
	c.plugged.Broadcast()
}

func (c *cable) closeOnHangup(file io.Closer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.file = file
	c.stream.closeOnHangup(file)
}

// other waits until the stream is not that one, which may be nil.
func (c *cable) other(than *stream) *stream {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.stream == than {
		c.plugged.Wait()
	}
	return c.stream
}

func (c *cable) Read(b []byte) (int, error) {
	for st := c.other(nil); ; st = c.other(st) {
		if n, err := st.Read(b); n > 0 {
			return n, nil
		} else if !st.isOrphan() {
			return n, err
		}
	}
}

func (c *cable) Write(b []byte) (int, error) {
	st := c.other(nil)
	if n, err := st.Write(b); !st.isOrphan() {
		return n, err
	}
	return len(b), nil
}

// CloseWrite sends end-of-file, now and on any later stream.
func (c *cable) CloseWrite() error {
	c.mu.Lock()
	c.ended = true
	st := c.stream
	c.mu.Unlock()
	return st.CloseWrite()
}
