package agent

import (
	"io"
	"sync"
)

// stdioStream joins one of a process's standard streams to a stream of the host's. In a fork that stream is
// gone, which the process must not notice: input waits, and output is dropped, until another is attached.
type stdioStream struct {
	mu       sync.Mutex
	attached sync.Cond
	stream   *stream
	// file is closed when the host hangs up.
	file  io.Closer
	ended bool
}

func newStdioStream(st *stream) *stdioStream {
	s := &stdioStream{}
	s.attached.L = &s.mu
	s.attach(st)
	return s
}

func (s *stdioStream) attach(st *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stream = st
	st.isStdio.Store(true)
	if s.file != nil {
		st.closeOnHangup(s.file)
	}
	if s.ended {
		_ = st.CloseWrite() // It fails only if the host is gone.
	}
	s.attached.Broadcast()
}

func (s *stdioStream) closeOnHangup(file io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.file = file
	s.stream.closeOnHangup(file)
}

// streamAfter waits until the stream is no longer old, which may be nil.
func (s *stdioStream) streamAfter(old *stream) *stream {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.stream == old {
		s.attached.Wait()
	}
	return s.stream
}

func (s *stdioStream) Read(b []byte) (int, error) {
	for st := s.streamAfter(nil); ; st = s.streamAfter(st) {
		if n, err := st.Read(b); n > 0 {
			return n, nil
		} else if !st.isDetached() {
			return n, err
		}
	}
}

func (s *stdioStream) Write(b []byte) (int, error) {
	st := s.streamAfter(nil)
	if n, err := st.Write(b); !st.isDetached() {
		return n, err
	}
	return len(b), nil
}

// CloseWrite sends end-of-file, now and on any later stream. The host need not hang this one up.
func (s *stdioStream) CloseWrite() error {
	s.mu.Lock()
	s.ended = true
	st := s.stream
	s.mu.Unlock()
	defer st.release()
	return st.CloseWrite()
}
