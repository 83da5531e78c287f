package agent

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"sync/atomic"
)

var errKnock = errors.New("a fork's host has knocked")

// line is the port as a session sees it. It outlasts the session: a fork's host ends that with a knock,
// and starts another.
type line struct {
	in  *bufio.Reader
	out io.Writer
	// knock is set while the guest is held to be saved.
	knock atomic.Pointer[[]byte]
	// onKnock is called before the session hears of it.
	onKnock func()
	knocked atomic.Bool
}

// Read relies on a knock's coming by itself. The host sends nothing else until it has the echo, and the
// kernel never joins what the host wrote apart.
func (l *line) Read(b []byte) (int, error) {
	if _, err := l.in.Peek(1); err != nil {
		return 0, err
	}
	if knock := l.knock.Load(); knock != nil {
		if waiting, _ := l.in.Peek(l.in.Buffered()); bytes.Equal(waiting, *knock) {
			_, _ = l.in.Discard(len(waiting)) // It is in the buffer.
			l.knocked.Store(true)
			l.onKnock()
			return 0, errKnock
		}
	}
	return l.in.Read(b)
}

func (l *line) Write(b []byte) (int, error) { return l.out.Write(b) }

func (l *line) Close() error { return nil }

// answer tells a host that has knocked that all before it was the old session's, which must have ended.
func (l *line) answer() error {
	_, err := l.out.Write(*l.knock.Swap(nil))
	return err
}
