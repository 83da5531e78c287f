package manager

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
)

// Command is a process to run in a sandbox.
type Command struct {
	Args []string `json:"args"`
	// Env is added to the sandbox's.
	Env []string `json:"env,omitempty"`
	// Dir and User default to the sandbox's.
	Dir  string `json:"dir,omitempty"`
	User *User  `json:"user,omitempty"`
	// Terminal, if set, gives the process one, whose output all goes to Stdout. The end of Stdin hangs it up.
	Terminal *Size `json:"terminal,omitempty"`

	// Without Stdin the input is empty, or on a terminal silent. A Read of it may still be pending after Wait.
	Stdin io.Reader `json:"-"`
	// Stdout and Stderr may be nil, and are written concurrently unless they are the same. A slow one holds the
	// process up. After one has failed, the rest of its output is dropped.
	Stdout, Stderr io.Writer `json:"-"`
}

// Size is a terminal's.
type Size struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Process is a command that has started. Call Wait, once.
type Process struct {
	// ID is containerd's for the exec.
	ID string

	sandbox *Sandbox
	// pipes are our ends of the standard streams, or nil.
	pipes   [3]*os.File
	copying sync.WaitGroup
}

// Exec starts a command. It fails with ErrNotRunning if the sandbox is stopped. The end of ctx does not end the process.
func (s *Sandbox) Exec(ctx context.Context, c Command) (_ *Process, err error) {
	ctx = s.m.Context(ctx)
	if len(c.Args) == 0 {
		return nil, errors.New("the command is empty")
	}
	p := &Process{ID: rand.Text(), sandbox: s}
	request := &tasks.ExecProcessRequest{ContainerID: s.container.ID, ExecID: p.ID, Terminal: c.Terminal != nil}
	spec, err := s.processSpec(c)
	if err != nil {
		return nil, err
	}
	if request.Spec, err = typeurl.MarshalAnyToProto(spec); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = p.Signal(context.WithoutCancel(ctx), unix.SIGKILL) // In case it started after all.
			p.release(context.WithoutCancel(ctx))
		}
	}()
	wanted := [3]bool{c.Stdin != nil, true, c.Terminal == nil}
	for i, path := range []*string{&request.Stdin, &request.Stdout, &request.Stderr} {
		if !wanted[i] {
			continue
		}
		*path = p.pipePath(i)
		if err := unix.Mkfifo(*path, 0o600); errors.Is(err, unix.ENOENT) {
			return nil, ErrNotRunning
		} else if err != nil {
			return nil, fmt.Errorf("make %s: %w", *path, err)
		}
		// The shim waits for a reader of the output, and is itself the reader that the input needs.
		if i != unix.Stdin {
			if p.pipes[i], err = os.OpenFile(*path, os.O_RDONLY|unix.O_NONBLOCK, 0); err != nil {
				return nil, err
			}
		}
	}
	service := s.m.client.TaskService()
	if _, err := service.Exec(ctx, request); err != nil {
		if native := errgrpc.ToNative(err); errdefs.IsNotFound(native) || errdefs.IsFailedPrecondition(native) {
			return nil, ErrNotRunning
		}
		return nil, shimError(err)
	}
	if c.Stdin != nil {
		if p.pipes[unix.Stdin], err = os.OpenFile(request.Stdin, os.O_WRONLY|unix.O_NONBLOCK, 0); err != nil {
			return nil, err
		}
	}
	if _, err := service.Start(ctx, &tasks.StartRequest{ContainerID: s.container.ID, ExecID: p.ID}); err != nil {
		return nil, shimError(err)
	}
	p.copyStreams(context.WithoutCancel(ctx), c)
	return p, nil
}

// Run runs a command to its end, and returns its exit status. The end of ctx kills it.
func (s *Sandbox) Run(ctx context.Context, c Command) (int, error) {
	p, err := s.Exec(ctx, c)
	if err != nil {
		return 0, err
	}
	detached := context.WithoutCancel(ctx)
	defer context.AfterFunc(ctx, func() { _ = p.Signal(detached, unix.SIGKILL) })() // It may have just exited.
	status, err := p.Wait(detached)
	return status, cmp.Or(err, context.Cause(ctx))
}

func (s *Sandbox) processSpec(c Command) (*specs.Process, error) {
	var spec struct{ Process *specs.Process }
	if err := json.Unmarshal(s.container.Spec.GetValue(), &spec); err != nil {
		return nil, fmt.Errorf("read the configuration of %s: %w", s.Spec.Name, err)
	}
	p, user := spec.Process, cmp.Or(c.User, &s.User)
	p.Args, p.Cwd, p.User, p.Env = c.Args, cmp.Or(c.Dir, p.Cwd), user.runtimeUser(), s.environment(*user, c.Env...)
	if size := c.Terminal; size != nil {
		p.Terminal, p.ConsoleSize = true, &specs.Box{Height: uint(size.Rows), Width: uint(size.Columns)}
	}
	return p, nil
}

func (p *Process) pipePath(stream int) string {
	return filepath.Join(p.sandbox.RunDir(), fmt.Sprintf("%s.%d", p.ID, stream))
}

func (p *Process) copyStreams(ctx context.Context, c Command) {
	if in := p.pipes[unix.Stdin]; in != nil {
		go func() {
			_, _ = io.Copy(in, c.Stdin) // Either way, there is no more.
			// Closed already means that the process is gone, and then the request fails too.
			if in.Close() == nil {
				_, _ = p.sandbox.m.client.TaskService().CloseIO(ctx, &tasks.CloseIORequest{ContainerID: p.sandbox.container.ID, ExecID: p.ID, Stdin: true})
			}
		}()
	}
	stdout, stderr := c.Stdout, c.Stderr
	if stdout != nil && sameWriter(stdout, stderr) {
		stdout = &lockedWriter{w: stdout}
		stderr = stdout
	}
	for pipe, w := range map[int]io.Writer{unix.Stdout: stdout, unix.Stderr: stderr} {
		if from := p.pipes[pipe]; from != nil {
			p.copying.Go(func() {
				if w != nil {
					_, _ = io.Copy(w, from) // The writer knows if it has failed.
				}
				_, _ = io.Copy(io.Discard, from)
			})
		}
	}
}

// sameWriter is a == b, which panics for a type that cannot be compared.
func sameWriter(a, b io.Writer) bool {
	defer func() { _ = recover() }()
	return a == b
}

type lockedWriter struct {
	mu sync.Mutex
	w  io.Writer
}

func (l *lockedWriter) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(b)
}

// statusKilled is that of a process which went down with its sandbox.
const statusKilled = 128 + int(unix.SIGKILL)

// Wait returns the exit status, once all output has been written. It outlasts a restart of containerd. If ctx ends
// first, the process goes on, and Wait may be called again.
func (p *Process) Wait(ctx context.Context) (int, error) {
	ctx = p.sandbox.m.Context(ctx)
	request := &tasks.WaitRequest{ContainerID: p.sandbox.container.ID, ExecID: p.ID}
	reply, err := p.sandbox.m.client.TaskService().Wait(ctx, request)
	for errdefs.IsUnavailable(errgrpc.ToNative(err)) {
		reply, err = p.sandbox.m.client.TaskService().Wait(ctx, request, grpc.WaitForReady(true))
	}
	if err != nil && ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	status := int(reply.GetExitStatus())
	if err != nil {
		status = statusKilled // Its shim has gone.
	}
	p.release(context.WithoutCancel(ctx))
	return status, nil
}

// release has the shim close its ends of the streams, which a background process could keep open for ever.
func (p *Process) release(ctx context.Context) {
	request := &tasks.DeleteProcessRequest{ContainerID: p.sandbox.container.ID, ExecID: p.ID}
	_, _ = p.sandbox.m.client.TaskService().DeleteProcess(ctx, request) // Otherwise it goes with the sandbox.
	p.copying.Wait()
	for i, pipe := range p.pipes {
		pipe.Close()
		os.Remove(p.pipePath(i))
	}
}

// Signal sends the process a signal. It is not an error if the process has ended.
func (p *Process) Signal(ctx context.Context, signal unix.Signal) error {
	m := p.sandbox.m
	_, err := m.client.TaskService().Kill(m.Context(ctx), &tasks.KillRequest{ContainerID: p.sandbox.container.ID, ExecID: p.ID, Signal: uint32(signal)})
	return ignoreNotFound(errgrpc.ToNative(err))
}

// Resize changes the size of the process's terminal.
func (p *Process) Resize(ctx context.Context, size Size) error {
	m := p.sandbox.m
	request := &tasks.ResizePtyRequest{ContainerID: p.sandbox.container.ID, ExecID: p.ID, Height: uint32(size.Rows), Width: uint32(size.Columns)}
	_, err := m.client.TaskService().ResizePty(m.Context(ctx), request)
	return ignoreNotFound(errgrpc.ToNative(err))
}
