package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
)

const (
	processName     = "agentbox-keeper"
	socketExtension = ".sock"
	// The descriptors of the starter's two connections.
	controlFD, inputFD = 3, 4
)

// Main never returns if this process was started as a keeper, and does nothing otherwise.
func Main() {
	if os.Args[0] != processName {
		return
	}
	signal.Ignore(unix.SIGHUP)
	_ = os.WriteFile("/proc/self/comm", []byte(processName), 0) // It is only for ps.
	control, controlErr := inherited(controlFD)
	input, inputErr := inherited(inputFD)
	if controlErr != nil || inputErr != nil {
		os.Exit(2)
	}
	if err := keep(context.Background(), control, input); err != nil {
		_ = control.send(hello{Version: version, Error: err.Error()}) // There is nobody else to tell.
		os.Exit(1)
	}
	os.Exit(0)
}

func inherited(fd uintptr) (*peer, error) {
	file := os.NewFile(fd, "starter")
	defer file.Close()
	conn, err := net.FileConn(file)
	return newPeer(conn), err
}

// process is what a keeper needs of a manager.Process.
type process interface {
	Signal(context.Context, unix.Signal) error
	Resize(context.Context, manager.Size) error
}

type keeper struct {
	info    Info
	process process
	stdin   io.WriteCloser
	output  *output
}

// keep returns an error only if the command did not start.
func keep(ctx context.Context, control, input *peer) error {
	o, err := receive[order](control)
	if err != nil {
		return err
	}
	var command manager.Command
	if err := json.Unmarshal(o.Command, &command); err != nil {
		return err
	}
	command.Args = o.Args
	m, err := manager.Connect(o.Options)
	if err != nil {
		return err
	}
	s, err := m.Find(ctx, o.Name)
	if err != nil {
		return err
	}
	hold, err := run.Join(ctx, m, s)
	if err != nil {
		return err
	}
	_ = s.Adopt(os.Getpid()) // Otherwise it lasts only as long as the starter's cgroup, which is most often long enough.

	k := &keeper{info: Info{Args: command.Args, Terminal: command.Terminal != nil, Started: time.Now(), Note: o.Note}}
	k.output = newOutput(k.info.Terminal)
	// No output goes anywhere until the starter has had its hello.
	k.output.mu.Lock()
	command.Stdout, command.Stderr = k.output.writer(stdout), k.output.writer(stderr)
	command.Stdin, k.stdin = io.Pipe()
	p, err := s.Exec(ctx, command)
	var listener net.Listener
	if err == nil {
		k.process = p
		if listener, err = net.Listen("unix", filepath.Join(s.RunDir(), p.ID[:12]+socketExtension)); err != nil {
			_ = p.Signal(ctx, unix.SIGKILL)
		}
	}
	if err != nil {
		_, failure := hold.Release(ctx)
		return errors.Join(err, failure)
	}
	if control.send(hello{Version: version, Info: k.info}) == nil && !o.Detached {
		k.output.addLocked(control)
		go k.obey(ctx, control)
	}
	k.output.mu.Unlock()
	go func() {
		k.feed(input)
		if !k.info.Terminal { // On a terminal, the next client types on.
			k.stdin.Close()
		}
	}()
	go k.acceptAll(ctx, listener)

	status, _ := p.Wait(ctx) // It fails only when ctx ends.
	listener.Close()
	// A client has a hold of its own, so with one attached the sandbox is that client's to stop.
	if k.output.attached.Load() == 0 && !run.IsTemporary(s) {
		_ = leave(s, ended{Version: version, Info: k.info, Status: status, Output: k.output.kept}) // The log has the status too.
	}
	_, _ = hold.Release(ctx) // Otherwise the next run stops it.
	if now, err := m.Find(ctx, o.Name); errors.Is(err, manager.ErrNotFound) || err == nil && now.RunDir() != s.RunDir() {
		Forget(s) // It was removed under the command.
	}
	k.output.sayExited(status)
	return nil
}

func (k *keeper) acceptAll(ctx context.Context, listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // Out of descriptors.
			continue
		}
		go k.serve(ctx, newPeer(conn))
	}
}

func (k *keeper) serve(ctx context.Context, client *peer) {
	defer client.conn.Close()
	info := k.info
	info.Attached = int(k.output.attached.Load())
	if client.send(hello{Version: version, Info: info}) != nil {
		return
	}
	switch first, _ := receive[request](client); { // One that only wanted the hello has hung up.
	case first.Input:
		k.feed(client)
	case first.Attach:
		k.output.add(client)
		k.obey(ctx, client)
	}
}

func (k *keeper) feed(client *peer) {
	for {
		r, err := receive[request](client)
		if err != nil {
			return
		}
		_, _ = k.stdin.Write(r.Data) // The command need not read.
	}
}

// obey carries out a client's requests until it goes away. They fail only if the command has ended.
func (k *keeper) obey(ctx context.Context, client *peer) {
	defer k.output.remove(client)
	for {
		r, err := receive[request](client)
		switch {
		case err != nil:
			return
		case r.Size != nil:
			_ = k.process.Resize(ctx, *r.Size)
		case r.Signal != 0:
			_ = k.process.Signal(ctx, unix.Signal(r.Signal))
		}
	}
}
