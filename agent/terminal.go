package agent

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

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

func (t *terminal) control(f func(fd int) error) error { return withDescriptor(t.master, f) }

// withDescriptor calls f with the file's descriptor, without making it blocking as File.Fd would.
func withDescriptor(file *os.File, f func(fd int) error) (err error) {
	raw, err := file.SyscallConn()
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
