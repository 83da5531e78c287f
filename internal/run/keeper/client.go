package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/manager"
)

// Errors that callers can tell apart with errors.Is.
var (
	ErrNoCommand = errors.New("no command is running")
	// ErrDetached says that the connection has ended, and the command may be going on.
	ErrDetached = errors.New("detached")
)

const helloTimeout = 30 * time.Second

// Client is attached to a command. The caller has a run.Hold on the sandbox.
type Client struct {
	Info Info
	// Rejoined says that another client started the command.
	Rejoined bool
	control  *peer
	// input is nil for a client that cannot type.
	input *peer
}

// Start starts a command, whose streams are ignored, under a new keeper. With detached, the client is only to be closed.
func Start(m *manager.Manager, s *manager.Sandbox, command manager.Command, note json.RawMessage, detached bool) (_ *Client, err error) {
	o := order{Options: m.Options(), Name: s.Spec.Name, Args: command.Args, Note: note, Detached: detached}
	command.Args = nil
	if o.Command, err = json.Marshal(command); err != nil {
		return nil, err
	}
	c := &Client{}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	if err := c.spawn(); err != nil {
		return nil, fmt.Errorf("start the command's keeper: %w", err)
	}
	if err := c.control.send(o); err != nil {
		return nil, fmt.Errorf("start the command's keeper: %w", err)
	}
	c.Info, err = readHello(c.control)
	return c, err
}

func (c *Client) spawn() error {
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: []string{processName}, Dir: "/", Env: []string{}, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	for _, ours := range []**peer{&c.control, &c.input} {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		theirs := os.NewFile(uintptr(pair[1]), "keeper")
		defer theirs.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, theirs)
		connected, err := inherited(uintptr(pair[0]))
		if err != nil {
			return err
		}
		*ours = connected
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // It says on the connection how it ends.
	return nil
}

func readHello(p *peer) (Info, error) {
	h, err := receive[hello](p)
	switch {
	case err != nil:
		return h.Info, fmt.Errorf("the command's keeper did not answer: %w", err)
	case h.Error != "":
		return h.Info, errors.New(h.Error)
	}
	return h.Info, checkVersion(h.Version)
}

// Command is one that is running.
type Command struct {
	Info
	socket string
}

func dial(socket string) (*peer, Info, error) {
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return nil, Info{}, ErrNoCommand
	}
	p := newPeer(conn)
	_ = conn.SetReadDeadline(time.Now().Add(helloTimeout)) // These fail only on a closed connection.
	info, err := readHello(p)
	_ = conn.SetReadDeadline(time.Time{})
	if err != nil {
		conn.Close()
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) {
			err = ErrNoCommand // It has just ended.
		}
		return nil, info, err
	}
	return p, info, nil
}

// List returns a sandbox's commands, oldest first.
func List(s *manager.Sandbox) (all []Command, err error) {
	sockets, _ := filepath.Glob(filepath.Join(s.RunDir(), "*"+socketExtension)) // The pattern is valid.
	for _, socket := range sockets {
		p, info, err := dial(socket)
		if errors.Is(err, ErrNoCommand) {
			continue
		} else if err != nil {
			return nil, err
		}
		p.conn.Close()
		all = append(all, Command{info, socket})
	}
	slices.SortFunc(all, func(a, b Command) int { return a.Started.Compare(b.Started) })
	return all, nil
}

// Attach joins the command, beside any other clients. Only a command with a terminal takes its input.
func (command Command) Attach() (c *Client, err error) {
	c = &Client{Rejoined: true}
	if c.control, c.Info, err = dial(command.socket); err != nil {
		return nil, err
	}
	if err = c.control.send(request{Attach: true}); err == nil && c.Info.Terminal {
		if c.input, _, err = dial(command.socket); err == nil {
			err = c.input.send(request{Input: true})
		}
	}
	if err != nil {
		c.Close()
		return nil, ErrNoCommand
	}
	return c, nil
}

// Feed copies the command's input, and returns why it stopped, or nil at the end of in.
func (c *Client) Feed(in io.Reader) error {
	if c.input == nil {
		return nil
	}
	defer c.input.conn.Close()
	for buffer := make([]byte, 32<<10); ; {
		n, err := in.Read(buffer)
		if n > 0 && c.input.send(request{Data: buffer[:n]}) != nil || errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// Signal sends the command a signal. Wait reports a connection that has failed.
func (c *Client) Signal(signal unix.Signal) { _ = c.control.send(request{Signal: int(signal)}) }

// Resize changes the size of the command's terminal.
func (c *Client) Resize(size manager.Size) { _ = c.control.send(request{Size: &size}) }

// Wait copies the command's output, and returns its exit status, or ErrDetached. If the reader of a pipe has gone, the
// command gets SIGPIPE, as it would outside a sandbox. Any other failure to write is returned once the command has ended.
func (c *Client) Wait(out, errOut io.Writer) (status int, failure error) {
	for {
		e, err := receive[event](c.control)
		if err != nil {
			return 0, ErrDetached
		} else if e.Exited {
			return e.Status, failure
		}
		switch err := e.writeTo(out, errOut); {
		case errors.Is(err, unix.EPIPE):
			go c.Signal(unix.SIGPIPE) // Not here, where it could wait for a keeper that waits for this reader.
			if e.Stream == stderr {
				errOut = io.Discard
			} else {
				out = io.Discard
			}
		case errors.Is(err, unix.EIO): // The terminal has closed.
			return 0, ErrDetached
		case err != nil && failure == nil:
			failure = err
		}
	}
}

// Close detaches. The command goes on, and without a terminal its input ends.
func (c *Client) Close() {
	for _, p := range []*peer{c.control, c.input} {
		if p != nil {
			p.conn.Close()
		}
	}
}
