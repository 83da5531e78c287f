package guest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/vmm"
)

const (
	consoleHeading = "; the console's last lines:\n"
	// maxStaleOutput bounds what a fork's guest may still have had to say to the host that saved it.
	maxStaleOutput = 512 << 20
)

// Conn is a VM whose agent has answered.
type Conn struct {
	vm       vmm.VM
	session  Session
	agent    api.AgentClient
	ops      api.OperationsService
	events   api.Agent_EventsClient
	kernel   string
	restored bool
	// current means that the agent is this release's. A snapshot keeps its own.
	current bool
	// breach is the first way in which the guest broke the protocol.
	breach atomic.Pointer[error]
}

// Handshake brings a VM that has just started to the point where its agent takes requests.
type Handshake func(life context.Context, c *Conn) error

// Connect starts a VM that ends with life, and gives its guest patience for the handshake.
func Connect(life context.Context, slot Slot, config vmm.Config, patience time.Duration, handshake Handshake) (*Conn, error) {
	config.NIC, config.OnDiskFull = slot.NIC, slot.OnDiskFull
	vm, err := vmm.Start(config)
	if err != nil {
		return nil, fmt.Errorf("start the VM: %w", err)
	}
	c := &Conn{vm: vm, restored: config.Restore != ""}
	context.AfterFunc(life, vm.Close)
	inTime := slot.Clock.AfterFunc(patience, vm.Close)
	err = handshake(life, c)
	if err == nil {
		err = c.subscribe(life)
	}
	if !inTime() {
		err = WithConsole(fmt.Errorf("the guest did not answer within %v", patience), vm)
	} else if err != nil {
		err = c.explain(err)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// NewConn is Connect, for a VM that is running and whose agent is reached already.
func NewConn(life context.Context, vm vmm.VM, session Session, agent api.AgentClient) (*Conn, error) {
	c := &Conn{vm: vm, session: session, agent: agent}
	c.ops, _ = agent.(api.OperationsService)
	context.AfterFunc(life, vm.Close)
	return c, c.subscribe(life)
}

func (c *Conn) subscribe(life context.Context) (err error) {
	if c.events, err = c.agent.Events(life, &emptypb.Empty{}); err != nil {
		return fromGuest(err)
	}
	return nil
}

// Initialize is the handshake with a guest that has booted or come from a template. It gives it its own clock and
// entropy, and says how many of the share's inodes it may cache.
func Initialize(maxInodes uint64) Handshake {
	return func(life context.Context, c *Conn) error {
		if err := c.openSession(); err != nil {
			return err
		}
		c.current = true
		return c.initialize(life, min(maxInodes, c.vm.MaxInodes()))
	}
}

// MountCache may follow [Initialize] in a handshake.
func (c *Conn) MountCache(life context.Context) error {
	if _, err := c.agent.MountCache(life, &emptypb.Empty{}); err != nil {
		return fromGuest(err)
	}
	return nil
}

// Reconnect is the handshake with a guest from a snapshot, which cannot tell that its port has a new peer. At
// the token that it was frozen with, its agent drops the old session.
func Reconnect(token []byte) Handshake {
	return func(_ context.Context, c *Conn) error {
		if err := resetSession(c.vm.Control(), token); err != nil {
			return err
		}
		return c.openSession()
	}
}

// resetSession sends the token, and reads past the rest of the old session to the token's echo.
func resetSession(port io.ReadWriter, token []byte) error {
	if _, err := port.Write(token); err != nil {
		return err
	}
	stale, buffer := io.LimitReader(port, maxStaleOutput), make([]byte, 32<<10)
	for last := []byte{}; !bytes.Equal(last, token); {
		kept := copy(buffer, last)
		n, err := stale.Read(buffer[kept:])
		if err != nil {
			return fmt.Errorf("wait for the guest's agent: %w", err)
		}
		last = buffer[max(kept+n-len(token), 0) : kept+n]
	}
	return nil
}

func (c *Conn) openSession() error {
	noteBreach := func(err error) { c.breach.CompareAndSwap(nil, &err) }
	mux, err := yamux.Client(api.WholeFrames(screenSession(c.vm.Control(), noteBreach)), api.SessionConfig())
	if err != nil {
		return err
	}
	session := &muxSession{Session: mux}
	c.session = session
	// The guest has no reason to open a stream.
	err = mux.GoAway()
	control, openErr := mux.OpenStream()
	if err := errors.Join(err, openErr); err != nil {
		return err
	}
	session.rpc = ttrpc.NewClient(screenMessages(api.Stream{Stream: control}, noteBreach))
	c.agent, c.ops = api.NewAgentClient(session.rpc), api.NewOperationsClient(session.rpc)
	return nil
}

func entropy() []byte {
	seed := make([]byte, 64)
	rand.Read(seed)
	return seed
}

// explain follows a broken connection. A dying VM breaks that first, and its own account is the better one.
func (c *Conn) explain(err error) error {
	if breach := c.breach.Load(); breach != nil {
		return *breach
	}
	select {
	case <-c.vm.Done():
		err = c.vm.Err()
	case <-time.After(time.Second):
	}
	return WithConsole(err, c.vm)
}

// close stops the VM, and waits until it is gone.
func (c *Conn) close() {
	c.vm.Close()
	if c.session != nil {
		c.session.Close()
	}
}

// WithConsole adds the last lines of a VM's console to an error.
func WithConsole(err error, vm vmm.VM) error {
	if console := vm.Console(); console != "" {
		return fmt.Errorf("%w%s%s", err, consoleHeading, console)
	}
	return err
}

// Brief returns an error's text without the console's lines that may follow it.
func Brief(err error) string {
	text, _, _ := strings.Cut(err.Error(), consoleHeading)
	return text
}
