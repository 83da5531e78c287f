package agent

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// stdio joins a process's standard streams to the host's, through pipes or through a terminal.
type stdio struct {
	streams [3]*stream
	// child and ours are the two ends of each pipe.
	child, ours [3]*os.File
	// consoleSocket is where crun sends the master of the terminal that it makes.
	consoleSocket *net.UnixListener
	terminal      *terminal
}

// newStdio makes pipes for the streams that ids names or, given a path, listens there for a terminal.
func (a *agent) newStdio(ids *api.Stdio, consoleSocket string) (_ *stdio, err error) {
	s := &stdio{}
	defer func() {
		if err != nil {
			s.launched()
		}
	}()
	for i, id := range []uint32{ids.GetStdin(), ids.GetStdout(), ids.GetStderr()} {
		if id == 0 {
			continue
		}
		if s.streams[i], err = a.streams.get(id); err != nil {
			return nil, err
		}
		if consoleSocket != "" {
			continue
		}
		if s.ours[i], s.child[i], err = os.Pipe(); err != nil {
			return nil, err
		}
		if i == unix.Stdin {
			s.ours[i], s.child[i] = s.child[i], s.ours[i]
		}
		s.streams[i].closeOnHangup(s.ours[i])
	}
	if consoleSocket != "" {
		s.consoleSocket, err = net.ListenUnix("unix", &net.UnixAddr{Name: consoleSocket})
	}
	return s, err
}

// launched closes what only crun needed.
func (s *stdio) launched() {
	for _, f := range s.child {
		if f != nil {
			f.Close()
		}
	}
	if s.consoleSocket != nil {
		s.consoleSocket.Close()
	}
}

// start begins copying. crun must have succeeded.
func (s *stdio) start() error {
	in, out := s.streams[unix.Stdin], s.streams[unix.Stdout]
	if s.consoleSocket == nil {
		if in != nil {
			go relay(s.ours[unix.Stdin], in, s.ours[unix.Stdin].Close)
		}
		for i := unix.Stdout; i <= unix.Stderr; i++ {
			if s.streams[i] != nil {
				go relay(s.streams[i], &batched{Reader: s.ours[i]}, s.streams[i].CloseWrite)
			}
		}
		return nil
	}

	master, err := receiveFile(s.consoleSocket)
	if err != nil {
		return fmt.Errorf("receive the terminal from crun: %w", err)
	}
	s.terminal = &terminal{master: master}
	if in != nil {
		// As under runc, the end of input hangs the terminal up.
		go relay(master, in, s.terminal.hangUpWhenQuiet)
	}
	if out == nil {
		go relay(io.Discard, s.terminal, master.Close)
		return nil
	}
	out.closeOnHangup(master)
	go relay(out, &batched{Reader: s.terminal}, func() error { return errors.Join(master.Close(), out.CloseWrite()) })
	return nil
}

// batched lets output gather for a moment after a short read. A program that writes line by line
// would otherwise cost a trip to the host for each line. Output that follows a silence is not delayed.
type batched struct {
	io.Reader
	short bool
}

func (r *batched) Read(b []byte) (int, error) {
	if r.short {
		time.Sleep(2 * time.Millisecond)
	}
	n, err := r.Reader.Read(b)
	r.short = n < 2048
	return n, err
}

// terminal is the master side of a process's terminal.
type terminal struct {
	master *os.File
	ending atomic.Bool
}

// quiet is how long a terminal that is ending must be silent before it counts as drained. It only
// matters when a background process keeps the terminal open: otherwise reading ends by itself.
const quiet = 250 * time.Millisecond

func (t *terminal) Read(b []byte) (int, error) {
	if t.ending.Load() {
		_ = t.hangUpWhenQuiet() // If this fails, so does the read.
	}
	n, err := t.master.Read(b)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		// The guest may have been too busy to read in time.
		_ = t.control(func(fd int) (err error) {
			if n, err = unix.Read(fd, b); err != nil {
				n = 0
			}
			return err
		})
		if n > 0 {
			err = nil
		}
	}
	return n, err
}

func (t *terminal) hangUpWhenQuiet() error {
	t.ending.Store(true)
	return t.master.SetReadDeadline(time.Now().Add(quiet))
}

func (t *terminal) resize(rows, columns uint32) error {
	return t.control(func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: uint16(rows), Col: uint16(columns)})
	})
}

// control calls f with the master's descriptor, without making it blocking as File.Fd would.
func (t *terminal) control(f func(fd int) error) (err error) {
	raw, err := t.master.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

func receiveFile(l *net.UnixListener) (*os.File, error) {
	// crun has exited, so its message is waiting or will never come.
	if err := l.SetDeadline(time.Now().Add(10 * time.Second)); err != nil {
		return nil, err
	}
	conn, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	oob := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 4096), oob)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(oob[:n])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("no descriptor in the message"), err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fds[0], true); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fds[0]), "terminal"), nil
}
