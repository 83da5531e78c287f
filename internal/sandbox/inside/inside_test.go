package inside

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox/control"
)

// guest is a shim whose guest gives one answer to every operation, and takes whatever it is sent.
type guest struct {
	control.Sandbox
	answer atomic.Pointer[func() io.Reader]
}

func (*guest) IdleFor() time.Duration { return 0 }

func (g *guest) Operate(context.Context, []byte) (io.ReadWriteCloser, error) {
	return struct {
		io.ReadCloser
		io.Writer
	}{io.NopCloser((*g.answer.Load())()), io.Discard}, nil
}

func newGuest(t testing.TB) (s Sandbox, answerWith func(func() io.Reader)) {
	g := &guest{}
	s.Socket = control.Socket(t.TempDir() + "/s")
	server, err := control.Serve(s.Socket, g)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return s, func(answer func() io.Reader) { g.answer.Store(&answer) }
}

func frames(all ...*api.Frame) []byte {
	var b bytes.Buffer
	for _, f := range all {
		_ = api.WriteFrame(&b, f)
	}
	return b.Bytes()
}

func once(data []byte) func() io.Reader { return func() io.Reader { return bytes.NewReader(data) } }

type endless struct{ data, rest []byte }

func (e *endless) Read(b []byte) (n int, _ error) {
	for n < len(b) {
		if len(e.rest) == 0 {
			e.rest = e.data
		}
		copied := copy(b[n:], e.rest)
		n, e.rest = n+copied, e.rest[copied:]
	}
	return n, nil
}

var described = &api.Frame{Entries: []*api.Entry{{Path: "/f"}}}

func TestAGuestsAnswersAreBounded(t *testing.T) {
	s, answerWith := newGuest(t)
	ctx := t.Context()
	for name, frame := range map[string]*api.Frame{"nothing": {}, "entries": described, "data": {Data: make([]byte, api.FrameData)}} {
		answerWith(func() io.Reader { return &endless{data: frames(frame)} })
		if _, err := s.List(ctx, "/", 1); !errors.Is(err, syscall.E2BIG) {
			t.Errorf("%s without end gave %v", name, err)
		}
	}

	answerWith(once(binary.AppendUvarint(nil, 1<<40)))
	if _, err := s.Stat(ctx, "/"); !errors.Is(err, errMalformed) {
		t.Errorf("a huge frame gave %v", err)
	}

	answerWith(once(frames(&api.Frame{Failure: &api.Failure{Message: "\x1b[2J" + strings.Repeat("x", 100_000)}})))
	if _, err := s.Stat(ctx, "/"); err == nil || len(err.Error()) > 2*maxErrorText || strings.Contains(err.Error(), "\x1b") {
		t.Errorf("a failure became %.100q", err)
	}

	answerWith(once(frames(described, &api.Frame{Data: []byte("part")})))
	f, err := s.Open(ctx, "/f")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	if data, err := io.ReadAll(f); string(data) != "part" || !errors.Is(err, ErrInterrupted) {
		t.Errorf("a file that was cut short gave %q, %v", data, err)
	}
}

func FuzzAnswers(f *testing.F) {
	done := &api.Frame{Done: true}
	f.Add(frames(described, done))
	f.Add(frames(&api.Frame{Command: &api.Command{Pid: 1}}, &api.Frame{Data: []byte("x")}, &api.Frame{Exit: &api.CommandExit{}}, done))
	f.Add(frames(&api.Frame{}, &api.Frame{Event: &api.FileEvent{Name: "x"}}, &api.Frame{Usage: &api.Usage{}}, done))
	s, answerWith := newGuest(f)
	f.Fuzz(func(t *testing.T, answer []byte) {
		answerWith(once(answer))
		ctx := t.Context()
		_, statErr := s.Stat(ctx, "/")
		_, writeErr := s.Write(ctx, "/", strings.NewReader("x"))
		exit, runErr := s.Run(ctx, Shell("true"), io.Discard, io.Discard)
		usage, usageErr := s.Usage(ctx)
		if (exit == nil) == (runErr == nil) || (usage == nil) == (usageErr == nil) {
			t.Errorf("a result and its error disagree: %v, %v; %v, %v", exit, runErr, usage, usageErr)
		}
		if err := errors.Join(statErr, writeErr, runErr, usageErr); err != nil && strings.Contains(err.Error(), "\x1b") {
			t.Errorf("an error can act on a terminal: %q", err)
		}
	})
}
