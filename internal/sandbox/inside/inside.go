// Package inside runs commands and works on files inside a running sandbox, through its control socket. The
// guest's agent does the work, so an image needs nothing for it, and no path is resolved on the host.
//
// All that comes back is the guest's word. It is bounded here, and is still to be escaped by whoever shows it.
package inside

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/util/escape"
)

const (
	maxErrorText = 2048
	// maxListing bounds the bytes of a list of files or of commands.
	maxListing = 32 << 20
)

var (
	// ErrInterrupted means that the sandbox stopped, or was paused, before it had answered in full.
	ErrInterrupted = errors.New("the sandbox stopped before it had answered")
	errMalformed   = errors.New("the guest's answer is malformed")
)

// Sandbox is the inside of one, as seen by one of its users.
type Sandbox struct {
	Socket control.Socket
	// User is a name or a uid. The default is the container's.
	User string
}

// Error is a failure in the guest, or a request that could only fail there. It matches its Errno with errors.Is.
type Error struct {
	Errno syscall.Errno
	Text  string
}

func (e *Error) Error() string { return e.Text }
func (e *Error) Unwrap() error { return e.Errno }

// call is an operation that is under way. It ends with its context.
type call struct {
	ctx  context.Context
	conn *control.Conn
	stop func() bool
}

func (s Sandbox) begin(ctx context.Context, o *api.Operation) (*call, error) {
	o.User = s.User
	encoded, err := proto.Marshal(o)
	switch {
	case err != nil:
		return nil, &Error{syscall.EINVAL, "names, arguments and variables must be UTF-8"}
	case len(encoded) > api.MaxOperation:
		return nil, &Error{syscall.E2BIG, fmt.Sprintf("the request is larger than %d KiB; put its data in a file", api.MaxOperation>>10)}
	}
	conn, err := s.Socket.Operate(ctx, encoded)
	if err != nil {
		return nil, err
	}
	return &call{ctx: ctx, conn: conn, stop: context.AfterFunc(ctx, func() { conn.Close() })}, nil
}

func (c *call) Close() error {
	c.stop()
	return c.conn.Close()
}

// next returns io.EOF once the operation has succeeded.
func (c *call) next() (*api.Frame, error) {
	f, err := api.ReadFrame(c.conn.Reader)
	switch {
	case err != nil && c.ctx.Err() != nil:
		return nil, context.Cause(c.ctx)
	case errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET):
		return nil, ErrInterrupted
	case err != nil:
		return nil, fmt.Errorf("%w: %w", errMalformed, err)
	case f.Failure != nil:
		text := f.Failure.Message
		return nil, &Error{syscall.Errno(f.Failure.Errno), escape.Unambiguous(strings.ToValidUTF8(text[:min(len(text), maxErrorText)], ""))}
	case f.Done:
		return nil, io.EOF
	}
	return f, nil
}

// open begins an operation, and returns its first frame.
func (s Sandbox) open(ctx context.Context, o *api.Operation) (*call, *api.Frame, error) {
	c, err := s.begin(ctx, o)
	if err != nil {
		return nil, nil, err
	}
	first, err := c.next()
	if errors.Is(err, io.EOF) {
		err = errMalformed
	}
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	return c, first, nil
}

// collect returns the rest of the frames, merged into one, and the commands among them.
func (c *call) collect() (all *api.Frame, commands []*api.Command, err error) {
	all = &api.Frame{}
	for size, count := 0, 0; size <= maxListing && count+len(all.Entries) <= 2*api.MaxEntries; count++ {
		f, err := c.next()
		if errors.Is(err, io.EOF) {
			return all, commands, nil
		} else if err != nil {
			return nil, nil, err
		}
		size += proto.Size(f)
		all.Entries = append(all.Entries, f.Entries...)
		if f.Command != nil {
			commands = append(commands, f.Command)
		}
		if f.Usage != nil {
			all.Usage = f.Usage
		}
	}
	return nil, nil, &Error{syscall.E2BIG, fmt.Sprintf("the answer is larger than %d MiB; ask for less at a time", maxListing>>20)}
}

// do carries out an operation that takes no data.
func (s Sandbox) do(ctx context.Context, o *api.Operation) (*api.Frame, error) {
	c, err := s.begin(ctx, o)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	all, _, err := c.collect()
	return all, err
}

// upload sends data, and returns the answer. A failure in the guest ends it early.
func (c *call) upload(data io.Reader) (*api.Frame, error) {
	var answer *api.Frame
	answered := make(chan error, 1)
	go func() {
		var err error
		answer, _, err = c.collect()
		c.conn.Close()
		answered <- err
	}()
	source := &errorReader{Reader: data}
	_, err := io.CopyBuffer(api.DataWriter{To: c.conn}, source, make([]byte, api.FrameData))
	if source.err != nil {
		c.conn.Close()
		<-answered
		return nil, source.err
	}
	if err == nil {
		_ = api.WriteFrame(c.conn, &api.Frame{Done: true}) // The answer says why this failed, or that the stream broke.
	}
	if failure := <-answered; failure != nil {
		return nil, failure
	} else if err != nil {
		return nil, errMalformed // It claims to have data that it was never sent.
	}
	return answer, nil
}

// errorReader keeps a reader's error apart from those of the writer.
type errorReader struct {
	io.Reader
	err error
}

func (r *errorReader) Read(b []byte) (int, error) {
	n, err := r.Reader.Read(b)
	if !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}

// Usage is how much of its CPUs, memory and disk a guest says that it uses.
type Usage = api.Usage

// Usage takes a fifth of a second.
func (s Sandbox) Usage(ctx context.Context) (*Usage, error) {
	all, err := s.do(ctx, &api.Operation{Kind: &api.Operation_Usage{Usage: &emptypb.Empty{}}})
	if err != nil {
		return nil, err
	}
	if u := all.Usage; u != nil && u.CpuPercent >= 0 && u.CpuPercent <= 100 {
		return u, nil
	}
	return nil, errMalformed
}
