package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	opOperate operation = "operate"
	opIdle    operation = "idle"
	// hangupCheck is how often a relay looks whether its caller has gone. It cannot read while the guest does not.
	hangupCheck = 2 * time.Second
)

// Operator is a [Sandbox] that programs can work in.
type Operator interface {
	// Operate begins an encoded Operation of the agent's.
	Operate(ctx context.Context, operation []byte) (io.ReadWriteCloser, error)
	// IdleFor returns how long ago activity was last seen. It looks only when it is asked.
	IdleFor() time.Duration
}

// answerPrograms reports whether the request was its to answer. rest is what has been read beyond that.
func answerPrograms(ctx context.Context, r request, conn *net.UnixConn, rest io.Reader, sandbox Sandbox, send func(reply)) bool {
	operator, ok := sandbox.(Operator)
	switch {
	case !ok || r.Version != version:
		return false
	case r.Operation == opOperate:
		operate(ctx, conn, rest, r.Guest, operator, send)
	case r.Operation == opIdle:
		send(reply{Idle: operator.IdleFor()})
	default:
		return false
	}
	return true
}

// operate answers opOperate. After the reply, the connection is the operation's stream.
func operate(ctx context.Context, conn *net.UnixConn, rest io.Reader, encoded []byte, sandbox Operator, send func(reply)) {
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel()
	workers.Go(func() {
		for checks := time.Tick(hangupCheck); !hasHungUp(conn); {
			select {
			case <-checks:
			case <-ctx.Done():
				return
			}
		}
		cancel()
	})
	in := io.MultiReader(rest, conn)
	if _, err := io.CopyN(io.Discard, in, 1); err != nil { // The request's newline.
		return
	}
	stream, err := sandbox.Operate(ctx, encoded)
	if err != nil {
		send(reply{Error: err.Error()})
		return
	}
	send(reply{})
	_ = conn.SetDeadline(time.Time{}) // It fails only on a closed connection.
	// However a copy ends, the other side sees its stream end, and the frames say whether that was too soon.
	workers.Go(func() {
		_, _ = io.Copy(struct{ io.Writer }{conn}, stream)
		_ = conn.CloseWrite()
	})
	workers.Go(func() {
		_, _ = io.Copy(stream, struct{ io.Reader }{in})
		cancel()
	})
	<-ctx.Done()
	stream.Close()
	conn.Close()
}

// hasHungUp reports whether the peer has closed both directions.
func hasHungUp(conn *net.UnixConn) (gone bool) {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			fds := []unix.PollFd{{Fd: int32(fd)}}
			_, _ = unix.Poll(fds, 0) // The next look makes up for one that is interrupted.
			gone = fds[0].Revents&unix.POLLHUP != 0
		})
	}
	return gone || err != nil
}

// Conn is the stream of an operation. All that is read from it is the guest's.
type Conn struct {
	net.Conn
	Reader *bufio.Reader
}

func (c *Conn) Read(b []byte) (int, error) { return c.Reader.Read(b) }

// Operate begins an encoded Operation of the agent's, in a sandbox's only container. ctx bounds only the beginning.
func (s Socket) Operate(ctx context.Context, operation []byte) (*Conn, error) {
	conn, err := s.dial()
	if err != nil {
		return nil, err
	}
	inTime := context.AfterFunc(ctx, func() { conn.Close() })
	c := &Conn{Conn: conn, Reader: bufio.NewReader(conn)}
	var line []byte
	var answer reply
	if err = json.NewEncoder(conn).Encode(request{Version: version, Operation: opOperate, Guest: operation}); err == nil {
		line, err = c.Reader.ReadBytes('\n')
	}
	if err == nil {
		err = json.Unmarshal(line, &answer)
	}
	switch {
	case !inTime():
		err = context.Cause(ctx)
	case err != nil:
		err = fmt.Errorf("the sandbox's shim did not answer: %w", err)
	case answer.Error == ErrNotRunning.Error():
		err = ErrNotRunning
	case answer.Error != "":
		err = errors.New(answer.Error)
	default:
		return c, nil
	}
	conn.Close()
	return nil, err
}

// IdleFor returns how long the sandbox has been idle, as the annotation idle counts it. Ask every few seconds.
func (s Socket) IdleFor() (time.Duration, error) {
	answer, err := s.exchange(request{Operation: opIdle}, func(Progress) {})
	return answer.Idle, err
}
