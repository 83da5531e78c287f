package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

const (
	statusNotStarted = 127
	// maxUnclaimed bounds the commands that are kept after their exit, because nobody has heard of that.
	maxUnclaimed = 32
	// pidLimit is above every real pid.
	pidLimit = 1 << 22
)

// commands are a container's processes that programs on the host have started. Unlike an exec, each belongs to
// the guest: it outlasts the stream that started it, and is found again in a fork.
type commands struct {
	mu    sync.Mutex
	byPid map[uint32]*command
	// unclaimed lists those of them that have exited, oldest first.
	unclaimed []*command
}

type command struct {
	info   *api.Command
	all    *commands
	reaper *reaper
	// pid is the one that the agent sees.
	pid int
	// stdin is nil for a command that reads /dev/null. inputTurn keeps writes to it whole.
	stdin     *os.File
	inputTurn sync.Mutex
	terminal  *terminal
	output    *output

	lastSignal       atomic.Uint32
	timedOut, exited atomic.Bool
}

// start starts a command, with the operation as the first reader of its output.
func (o *operation) start(id uint32, r *api.Start) (*command, error) {
	spec, err := o.commandSpec(r)
	if err != nil {
		return nil, err
	}
	c := &command{
		all: &o.container.commands, reaper: o.agent.reaper, output: newOutput(),
		info: &api.Command{Args: r.Args, Env: r.Env, Dir: o.Path, Tag: r.Tag, Terminal: spec.Terminal},
	}
	sources, exited, err := c.launch(o, id, spec, r.Stdin)
	if err != nil {
		return nil, err
	}
	if c.info.Pid = pidInContainer(c.pid); c.info.Pid == 0 {
		c.info.Pid = pidLimit + id // It has exited already, and its own may soon be another's.
	}
	c.all.add(c)
	c.output.subscribe(o, c.info)

	stopTimer := func() bool { return false }
	if r.TimeoutNanos > 0 {
		stopTimer = time.AfterFunc(time.Duration(r.TimeoutNanos), func() {
			c.timedOut.Store(true)
			_ = c.signal(unix.SIGKILL) // It may have just exited.
		}).Stop
	}
	drain := c.output.copyFrom(sources)
	go func() {
		exit := &api.CommandExit{Status: <-exited}
		stopTimer()
		c.exited.Store(true)
		if sig := c.lastSignal.Load(); exit.Status == 128+sig && sig != 0 {
			exit.Signal, exit.TimedOut = sig, c.timedOut.Load()
		}
		o.container.cgroup.reportOOM()
		o.agent.events.add(&api.Event{Event: &api.Event_Exit{Exit: &api.Exit{Process: id, Status: exit.Status}}})
		if c.terminal == nil && c.stdin != nil {
			c.stdin.Close()
		}
		drain()
		c.all.retire(c)
		c.output.end(exit)
	}()
	return c, nil
}

// commandSpec describes the process, as far as possible like the container's own.
func (o *operation) commandSpec(r *api.Start) (*specs.Process, error) {
	if len(r.Args) == 0 || r.Args[0] == "" {
		return nil, failure{unix.EINVAL, "the command names no program"}
	}
	spec := o.defaults
	spec.Args, spec.Terminal, spec.ConsoleSize = slices.Clone(r.Args), r.Terminal != nil, nil
	if r.Terminal != nil {
		spec.ConsoleSize = &specs.Box{Height: uint(r.Terminal.Rows), Width: uint(r.Terminal.Columns)}
	}
	env := map[string]string{}
	for _, variable := range spec.Env {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	err := o.inContainer(func(f *files) error {
		spec.User, spec.Cwd, env["HOME"] = f.account.User, f.path, f.account.home
		if name := f.account.name; name != "" {
			env["USER"], env["LOGNAME"] = name, name
		}
		if r.Fallback != "" {
			if _, err := os.Stat(r.Args[0]); err != nil {
				spec.Args[0] = r.Fallback
			}
		}
		if info, err := os.Stat(f.path); err != nil || !info.IsDir() {
			return failure{unix.EINVAL, fmt.Sprintf("the working directory %s does not exist, or is closed to the user", f.path)}
		}
		return nil
	})
	maps.Copy(env, r.Env)
	spec.Env = nil
	for _, name := range slices.Sorted(maps.Keys(env)) {
		spec.Env = append(spec.Env, name+"="+env[name])
	}
	return &spec, err
}

// launch returns the files from which to read the standard output and error, or else the terminal.
func (c *command) launch(o *operation, id uint32, spec *specs.Process, stdin bool) (sources []*os.File, exited <-chan uint32, err error) {
	base := filepath.Join(o.container.dir, strconv.Itoa(int(id)))
	data, err := json.Marshal(spec)
	if err == nil {
		err = os.WriteFile(base+".json", data, 0o600)
	}
	if err != nil {
		return nil, nil, err
	}
	defer os.Remove(base + ".json")
	defer os.Remove(base + ".pid")
	args := []string{"exec", "--detach", "--process=" + base + ".json", "--pid-file=" + base + ".pid"}

	var child, ours [3]*os.File
	defer func() {
		for i := range child {
			child[i].Close()
			if err != nil {
				ours[i].Close()
			}
		}
	}()
	var console *net.UnixListener
	if spec.Terminal {
		if console, err = net.ListenUnix("unix", &net.UnixAddr{Name: base + ".console"}); err != nil {
			return nil, nil, err
		}
		defer console.Close()
		args = append(args, "--console-socket="+base+".console")
	}
	for i := range child {
		if spec.Terminal || i == unix.Stdin && !stdin {
			continue
		}
		if ours[i], child[i], err = os.Pipe(); err != nil {
			return nil, nil, err
		}
		if i == unix.Stdin {
			ours[i], child[i] = child[i], ours[i]
		}
		// So that the user can open /dev/stdout.
		if err := child[i].Chown(int(spec.User.UID), int(spec.User.GID)); err != nil {
			return nil, nil, err
		}
	}
	c.pid, exited, err = c.reaper.launch(func() (int, error) {
		if err := o.agent.crun(child, append(args, o.container.name)...); err != nil {
			return 0, failure{unix.EINVAL, err.Error()}
		}
		text, err := os.ReadFile(base + ".pid")
		if err != nil {
			return 0, err
		}
		return strconv.Atoi(string(text))
	})
	if err != nil || !spec.Terminal {
		c.stdin = ours[unix.Stdin]
		return ours[unix.Stdout:], exited, err
	}
	if c.stdin, err = receiveFile(console); err != nil {
		return nil, nil, errors.Join(err, c.signal(unix.SIGKILL))
	}
	c.terminal = &terminal{master: c.stdin}
	return []*os.File{c.stdin}, exited, nil
}

// pidInContainer returns zero for a process that is gone.
func pidInContainer(pid int) uint32 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := bytes.Cut(status, []byte("\nNSpid:"))
	line, _, _ := strings.Cut(string(rest), "\n")
	inner, _ := parseID(line[strings.LastIndexByte(line, '\t')+1:])
	return inner
}

// follow returns when the operation has been sent the command's exit, or has been hung up.
func (c *command) follow(o *operation) error {
	err := c.output.wait(o)
	if err == nil {
		c.all.forget(c)
	}
	return err
}

func (c *command) input(o *operation, thenClose bool) error {
	switch {
	case c.stdin == nil:
		return failure{unix.EINVAL, "the command was started without standard input"}
	case thenClose && c.terminal != nil:
		return failure{unix.EINVAL, "a terminal's input cannot be closed; send it Ctrl-D"}
	}
	c.inputTurn.Lock()
	defer c.inputTurn.Unlock()
	// A command that does not read must not keep an operation that has been given up.
	interrupted := make(chan struct{})
	stop := context.AfterFunc(o.stream.hungUp, func() { _ = c.stdin.SetWriteDeadline(time.Now()); close(interrupted) })
	err := o.receive(func(data []byte) error { _, err := c.stdin.Write(data); return err })
	if !stop() {
		<-interrupted
		_ = c.stdin.SetWriteDeadline(time.Time{}) // It fails only if the file is closed.
	}
	if errors.Is(err, os.ErrClosed) || errors.Is(err, unix.EPIPE) {
		return failure{unix.EINVAL, "the command's standard input is closed"}
	}
	if err == nil && thenClose {
		c.stdin.Close()
	}
	return err
}

// signal goes to the command's process group, so that it reaches what a shell has started.
func (c *command) signal(sig unix.Signal) error {
	if err := c.reaper.signal(c.pid, 0); err != nil {
		return notRunning(c.info.Pid)
	}
	c.lastSignal.Store(uint32(sig))
	if err := unix.Kill(-c.pid, sig); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return c.reaper.signal(c.pid, sig)
}

func (c *command) resize(size *api.TerminalSize) error {
	if c.terminal == nil {
		return failure{unix.EINVAL, "the command has no terminal"}
	}
	return c.terminal.resize(size.GetRows(), size.GetColumns())
}

func notRunning(pid uint32) error {
	return failure{unix.ESRCH, fmt.Sprintf("no command with the pid %d is running", pid)}
}

func (s *commands) add(c *command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byPid == nil {
		s.byPid = map[uint32]*command{}
	}
	s.byPid[c.info.Pid] = c
}

func (s *commands) retire(c *command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unclaimed = append(s.unclaimed, c); len(s.unclaimed) > maxUnclaimed {
		s.forgetLocked(s.unclaimed[0])
	}
}

func (s *commands) forget(c *command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetLocked(c)
}

func (s *commands) forgetLocked(c *command) {
	s.unclaimed = slices.DeleteFunc(s.unclaimed, func(other *command) bool { return other == c })
	if s.byPid[c.info.Pid] == c {
		delete(s.byPid, c.info.Pid)
	}
}

func (s *commands) find(pid uint32) *command {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byPid[pid]
}

// with calls f for a command that is running.
func (s *commands) with(pid uint32, f func(*command) error) error {
	if c := s.find(pid); c != nil && !c.exited.Load() {
		return f(c)
	}
	return notRunning(pid)
}

func (s *commands) attach(o *operation, pid uint32) error {
	c := s.find(pid)
	if c == nil {
		return notRunning(pid)
	}
	c.output.subscribe(o, c.info)
	return c.follow(o)
}

func (s *commands) list(o *operation) error {
	s.mu.Lock()
	all := maps.Clone(s.byPid)
	s.mu.Unlock()
	for _, pid := range slices.Sorted(maps.Keys(all)) {
		if c := all[pid]; !c.exited.Load() {
			if err := o.send(&api.Frame{Command: c.info}); err != nil {
				return err
			}
		}
	}
	return nil
}
