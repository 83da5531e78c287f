package control

import (
	"errors"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/policy"
)

type echo struct{ Sandbox }

func (echo) Status() Status              { return Status{Running: true} }
func (echo) Flush() error                { return errors.New("flush") }
func (echo) Apply(c policy.Change) error { return errors.New(c.Rules) }
func (echo) Seal() error                 { return nil }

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
