package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/policy"
)

type echo struct{ Sandbox }

func (echo) Status() Status                { return Status{Running: true} }
func (echo) Flush() error                  { return errors.New("flush") }
func (echo) Apply(c policy.Change) error   { return errors.New(c.Rules) }
func (echo) Seal() error                   { return nil }
func (echo) Suspend(context.Context) error { return errors.New("suspend") }
func (echo) Resume(context.Context) error  { return errors.New("resume") }

func (echo) Save(_ context.Context, name string, report func(Progress)) (Saved, error) {
	report(Progress{Stage: name})
	return Saved{}, nil
}

func TestTheSocketsLife(t *testing.T) {
	socket := SocketFor(t.TempDir(), strings.Repeat("long", 30)+".0123")
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: string(socket)})
	if err != nil {
		t.Fatal(err)
	}
	stale.SetUnlinkOnClose(false)
	stale.Close()
	if err := socket.Seal(); !errors.Is(err, ErrNotRunning) {
		t.Errorf("a stale socket gave %v", err)
	}

	server, err := Serve(socket, echo{})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Serve(socket, echo{}); err == nil || !socket.Running() || socket.Seal() != nil {
		t.Error("a second server displaced the first")
	}
	if info, err := os.Stat(string(socket)); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	if err := socket.Apply(policy.Change{Rules: "ok.test"}); err == nil || err.Error() != "ok.test" {
		t.Errorf("want the sandbox's error, got %v", err)
	}
	if _, err := socket.call(request{Operation: "future"}); err == nil || !strings.Contains(err.Error(), "restart") {
		t.Errorf("an unknown request gave %v", err)
	}
	server.Close()
	if _, err := os.Stat(string(socket)); err == nil {
		t.Error("the socket is still there")
	}
}

// A shim goes on running when the command is upgraded.
func TestRequestsAndRepliesAreThoseOfVersion1(t *testing.T) {
	socket := SocketFor(t.TempDir(), "key")
	server, err := Serve(socket, echo{})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	for ask, want := range map[string]string{
		`{"v":1,"op":"status"}`: `{"status":{"running":true,`, `{"v":1,"op":"seal"}`: `{}`, `{"v":1,"op":"flush"}`: `{"error":"flush"`,
		`{"v":1,"op":"apply","change":{"action":"allow","rules":"ok.test"}}`: `{"error":"ok.test"`,
		`{"v":1,"op":"suspend"}`: `{"error":"suspend"`, `{"v":1,"op":"resume"}`: `{"error":"resume"`,
		`{"v":1,"op":"save","name":"a"}`: `{"progress":{"stage":"a","bytes":0}}` + "\n",
	} {
		conn, err := net.Dial("unix", string(socket))
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintln(conn, ask)
		if got, _ := io.ReadAll(conn); !strings.HasPrefix(string(got), want) {
			t.Errorf("%s gets %s", ask, got)
		}
		conn.Close()
	}
}

func TestAFlushThatMeetsTheShimsEndFindsItNotRunning(t *testing.T) {
	socket := SocketFor(t.TempDir(), "key")
	listener, err := listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		conn, err := listener.Accept()
		listener.Close()
		if err == nil {
			_, _ = conn.Read(make([]byte, 1)) // To close with the rest unread is to reset.
			conn.Close()
		}
	}()
	if _, err := socket.Flush(); !errors.Is(err, ErrNotRunning) {
		t.Error(err)
	}
}
