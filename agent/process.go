package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// process is a container's first process or an exec, from its launch until its exit.
type process struct {
	id        uint32
	pid       int
	container *container
	stdio     *stdio
}

var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

// launch makes a process with a crun command, create or exec, and reports its exit when that comes.
func (a *agent) launch(c *container, id uint32, tty bool, ids *api.Stdio, command ...string) (*process, error) {
	base := filepath.Join(c.dir, strconv.Itoa(int(id)))
	pidFile, consoleSocket := base+".pid", ""
	defer os.Remove(pidFile)
	command = append(command, "--pid-file="+pidFile)
	if tty {
		consoleSocket = base + ".console"
		command = append(command, "--console-socket="+consoleSocket)
	}
	stdio, err := a.newStdio(ids, consoleSocket)
	if err != nil {
		return nil, err
	}
	defer stdio.launched()

	pid, exited, err := a.reaper.launch(func() (int, error) {
		if err := a.crun(stdio.child, append(command, c.name)...); err != nil {
			return 0, err
		}
		text, err := os.ReadFile(pidFile)
		if err != nil {
			return 0, err
		}
		return strconv.Atoi(string(text))
	})
	if err != nil {
		return nil, err
	}
	if err := stdio.start(); err != nil {
		return nil, errors.Join(err, a.reaper.signal(pid, unix.SIGKILL))
	}

	p := &process{id: id, pid: pid, container: c, stdio: stdio}
	a.mu.Lock()
	a.processes[id] = p
	a.mu.Unlock()
	go func() { a.exited(p, <-exited) }()
	return p, nil
}

func (a *agent) exited(p *process, status uint32) {
	a.mu.Lock()
	delete(a.processes, p.id)
	a.mu.Unlock()
	if p.stdio.terminal != nil {
		_ = p.stdio.terminal.hangUpWhenQuiet() // It fails if the terminal has ended already.
	}
	if p.id == p.container.id {
		// In a shared PID namespace, the container's other processes would live on.
		_ = p.container.cgroup.signalAll(unix.SIGKILL) // It fails if the container is deleted already.
	}
	// Engines set OOMKilled only if they hear of it before the exit.
	p.container.cgroup.reportOOM()
	a.events.add(&api.Event{Event: &api.Event_Exit{Exit: &api.Exit{Process: p.id, Status: status}}})
}

func (a *agent) process(id uint32) (*process, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if p := a.processes[id]; p != nil {
		return p, nil
	}
	return nil, errFinished
}

func (a *agent) Exec(_ context.Context, r *api.ExecRequest) (*empty, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	var spec specs.Process
	if err := json.Unmarshal(r.Spec, &spec); err != nil {
		return nil, err
	}
	file := filepath.Join(c.dir, fmt.Sprintf("%d.json", r.Process))
	if err := os.WriteFile(file, r.Spec, 0o600); err != nil {
		return nil, err
	}
	defer os.Remove(file)
	_, err = a.launch(c, r.Process, spec.Terminal, r.Stdio, "exec", "--detach", "--process="+file)
	return &empty{}, err
}

func (a *agent) Signal(_ context.Context, r *api.SignalRequest) (*empty, error) {
	p, err := a.process(r.Process)
	if err != nil {
		return nil, err
	}
	if r.All {
		return &empty{}, p.container.cgroup.signalAll(unix.Signal(r.Signal))
	}
	err = a.reaper.signal(p.pid, unix.Signal(r.Signal))
	if errors.Is(err, unix.ESRCH) {
		return nil, errFinished
	}
	return &empty{}, err
}

func (a *agent) Resize(_ context.Context, r *api.ResizeRequest) (*empty, error) {
	p, err := a.process(r.Process)
	if err != nil {
		return nil, err
	}
	if p.stdio.terminal == nil {
		return nil, fmt.Errorf("the process has no terminal: %w", errdefs.ErrFailedPrecondition)
	}
	return &empty{}, p.stdio.terminal.resize(r.Rows, r.Columns)
}
