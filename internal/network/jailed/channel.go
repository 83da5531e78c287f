package jailed

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// writeTimeout ends a channel whose other end has stopped reading.
const writeTimeout = time.Minute

var errEnded = errors.New("the gateway has ended")

// message is a call, a reply or a notification. On the socket it is JSON, after its length as four
// big-endian bytes.
type message struct {
	// Op is empty in a reply.
	Op string `json:",omitempty"`
	// ID pairs a call with its reply. A notification has none.
	ID    uint64          `json:",omitempty"`
	Body  json.RawMessage `json:",omitempty"`
	Error string          `json:",omitempty"`

	socket *os.File // came with it, and is the receiver's to close
}

// channel is one end of the socket between the shim and its gateway. Either end makes calls.
type channel struct {
	conn *net.UnixConn
	// maxSize bounds a message that is received.
	maxSize uint32
	// takesSockets says that descriptors are received. Otherwise the kernel discards them.
	takesSockets bool

	writeMu sync.Mutex

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan message // nil once nothing more can be received
}

func newChannel(conn *net.UnixConn, maxSize uint32, takesSockets bool) *channel {
	return &channel{conn: conn, maxSize: maxSize, takesSockets: takesSockets, waiting: map[uint64]chan message{}}
}

// send writes m with a body, and with a copy of socket unless that is nil.
func (c *channel) send(m message, body any, socket syscall.Conn) (err error) {
	if m.Body, err = json.Marshal(body); err != nil {
		return err
	}
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	frame := append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...)

	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	_ = c.conn.SetWriteDeadline(time.Now().Add(writeTimeout))
	sent := 0
	if socket != nil {
		raw, rawErr := socket.SyscallConn()
		if rawErr == nil {
			rawErr = raw.Control(func(fd uintptr) { sent, _, err = c.conn.WriteMsgUnix(frame, unix.UnixRights(int(fd)), nil) })
		}
		err = cmp.Or(rawErr, err)
	}
	if err == nil && sent < len(frame) {
		_, err = c.conn.Write(frame[sent:])
	}
	if err != nil {
		_ = c.conn.CloseWrite() // Half a message may have been sent.
	}
	return err
}

// reply answers a call.
func (c *channel) reply(call message, body any, socket syscall.Conn, failure error) {
	m := message{ID: call.ID}
	if failure != nil {
		m.Error, body, socket = clip(failure.Error()), nil, nil
	}
	_ = c.send(m, body, socket) // If it fails, the other end finds the channel closed.
}

// call sends a request and waits for its reply, whose body it decodes into result unless that is nil. It
// returns the socket that came with the reply, if any.
func (c *channel) call(ctx context.Context, op string, body any, socket syscall.Conn, result any) (*os.File, error) {
	replies := make(chan message, 1)
	c.mu.Lock()
	if c.waiting == nil {
		c.mu.Unlock()
		return nil, errEnded
	}
	c.lastID++
	id := c.lastID
	c.waiting[id] = replies
	c.mu.Unlock()
	defer c.forget(id, replies)

	if err := c.send(message{Op: op, ID: id}, body, socket); err != nil {
		return nil, fmt.Errorf("%w: %w", errEnded, err)
	}
	select {
	case <-ctx.Done():
		if op == opAsk {
			_ = c.send(message{Op: opWithdraw, ID: id}, nil, nil) // If it fails, all calls end.
		}
		return nil, ctx.Err()
	case m, ok := <-replies:
		switch {
		case !ok:
			return nil, errEnded
		case m.Error != "":
			return nil, errors.New(clip(m.Error))
		case result != nil:
			return m.socket, json.Unmarshal(m.Body, result)
		}
		return m.socket, nil
	}
}

// forget stops waiting for a reply, and drops one that came too late.
func (c *channel) forget(id uint64, replies chan message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.waiting, id)
	select {
	case m := <-replies:
		m.closeSocket()
	default:
	}
}

func (m message) closeSocket() {
	if m.socket != nil {
		_ = m.socket.Close()
	}
}

// serve passes each call and notification to handle, in order, until that or the channel fails. It returns
// nil if the other end closed the channel.
func (c *channel) serve(handle func(message) error) error {
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, replies := range c.waiting {
			close(replies)
		}
		c.waiting = nil
	}()
	for {
		m, err := c.receive()
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, unix.ECONNRESET):
			return nil
		case err != nil:
			return err
		case m.Op == "":
			c.deliver(m)
		default:
			if err := handle(m); err != nil {
				return err
			}
		}
	}
}

func (c *channel) deliver(reply message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if replies, ok := c.waiting[reply.ID]; ok {
		delete(c.waiting, reply.ID)
		replies <- reply
	} else {
		reply.closeSocket()
	}
}

func (c *channel) receive() (m message, err error) {
	var (
		prefix [4]byte
		got    int
	)
	if c.takesSockets {
		if got, m.socket, err = c.readWithSocket(prefix[:]); err != nil {
			return m, err
		}
	}
	if _, err := io.ReadFull(c.conn, prefix[got:]); err != nil {
		return m, err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if size > c.maxSize {
		return m, fmt.Errorf("a message has %d bytes, and the limit is %d", size, c.maxSize)
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(c.conn, data); err != nil {
		return m, err
	}
	if json.Unmarshal(data, &m) != nil {
		return m, errors.New("a message is malformed")
	}
	return m, nil
}

func (c *channel) readWithSocket(b []byte) (n int, socket *os.File, err error) {
	control := make([]byte, unix.CmsgSpace(4))
	n, size, _, _, err := c.conn.ReadMsgUnix(b, control)
	if err != nil {
		return 0, nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:size]) // There is none if descriptors have run out.
	for i := range messages {
		if fds, _ := unix.ParseUnixRights(&messages[i]); len(fds) > 0 {
			socket = os.NewFile(uintptr(fds[0]), "socket")
		}
	}
	return n, socket, nil
}

// connOf turns a socket that was received into a connection.
func connOf(socket *os.File, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	if socket == nil {
		return nil, errNoSocket
	}
	defer socket.Close()
	return net.FileConn(socket)
}

var errNoSocket = errors.New("the gateway is out of file descriptors")
