package inside

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
)

// Command says what to run.
type Command struct {
	Args []string
	// Fallback is the program to run if the sandbox has no Args[0].
	Fallback string
	// Env is added to the container's.
	Env map[string]string
	Dir string
	// Without Stdin or a Terminal, it reads /dev/null.
	Stdin    bool
	Terminal *TerminalSize
	// Timeout, if not zero, is when it is killed.
	Timeout time.Duration
	Tag     string
}

// Shell returns the command that runs a script with bash, or with sh in an image that has no bash.
func Shell(script string) Command {
	return Command{Args: []string{"/bin/bash", "-c", script}, Fallback: "/bin/sh"}
}

type (
	// TerminalSize is in characters.
	TerminalSize = api.TerminalSize
	// Running describes a command that has been started.
	Running = api.Command
	// Exit is how a command ended.
	Exit = api.CommandExit
)

// Process follows a command. The command belongs to the guest: it goes on after Close, and in a fork. While nobody
// follows it, the last MiB of its output is kept for [Sandbox.Attach], and so is its exit.
type Process struct {
	Pid      uint32
	Terminal bool
	*call
}

// CheckEnv says what is wrong with a set of variables.
func CheckEnv(env map[string]string) error {
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return &Error{syscall.EINVAL, fmt.Sprintf("the variable %.100q has an empty name, = in its name, or a NUL", name)}
		}
	}
	return nil
}

// Start starts a command, and follows it until ctx ends.
func (s Sandbox) Start(ctx context.Context, c Command) (*Process, error) {
	if len(c.Args) == 0 || c.Args[0] == "" || strings.Contains(strings.Join(c.Args, ""), "\x00") {
		return nil, &Error{syscall.EINVAL, "the command names no program, or has a NUL in it"}
	}
	if err := CheckEnv(c.Env); err != nil {
		return nil, err
	}
	return s.follow(ctx, &api.Operation{Path: c.Dir, Kind: &api.Operation_Start{Start: &api.Start{
		Args: c.Args, Fallback: c.Fallback, Env: c.Env, Stdin: c.Stdin, Terminal: c.Terminal, TimeoutNanos: int64(c.Timeout), Tag: c.Tag,
	}}})
}

// Attach follows a command that was started earlier. It fails with ESRCH if there is none.
func (s Sandbox) Attach(ctx context.Context, pid uint32) (*Process, error) {
	return s.follow(ctx, &api.Operation{Kind: &api.Operation_Attach{Attach: pid}})
}

func (s Sandbox) follow(ctx context.Context, o *api.Operation) (*Process, error) {
	c, first, err := s.open(ctx, o)
	if err != nil {
		return nil, err
	}
	if first.Command == nil {
		c.Close()
		return nil, errMalformed
	}
	return &Process{Pid: first.Command.Pid, Terminal: first.Command.Terminal, call: c}, nil
}

// Wait copies the command's output, and returns its exit. A terminal has only stdout.
func (p *Process) Wait(stdout, stderr io.Writer) (*Exit, error) {
	defer p.Close()
	for {
		f, err := p.next()
		switch {
		case errors.Is(err, io.EOF):
			return nil, errMalformed
		case err != nil:
		case f.Exit != nil:
			return f.Exit, nil
		case len(f.Stderr) > 0:
			_, err = stderr.Write(f.Stderr)
		default:
			_, err = stdout.Write(f.Data)
		}
		if err != nil {
			return nil, err
		}
	}
}

// Run starts a command and waits for it. If ctx ends first, it kills the command.
func (s Sandbox) Run(ctx context.Context, c Command, stdout, stderr io.Writer) (*Exit, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	// Without its pid, it could not be killed.
	p, err := s.Start(context.WithoutCancel(ctx), c)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { p.conn.Close() })()
	p.ctx = ctx
	exit, err := p.Wait(stdout, stderr)
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second)
		defer cancel()
		_ = s.Signal(ctx, p.Pid, syscall.SIGKILL) // It may have ended, or the sandbox may have.
	}
	return exit, err
}

// Commands lists those that are running.
func (s Sandbox) Commands(ctx context.Context) ([]*Running, error) {
	c, err := s.begin(ctx, &api.Operation{Kind: &api.Operation_Commands{Commands: &emptypb.Empty{}}})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	_, commands, err := c.collect()
	return commands, err
}

// Input writes to a command's standard input or terminal, and with thenClose ends its standard input.
func (s Sandbox) Input(ctx context.Context, pid uint32, data io.Reader, thenClose bool) error {
	c, err := s.begin(ctx, &api.Operation{Kind: &api.Operation_Input{Input: &api.CommandInput{Pid: pid, Close: thenClose}}})
	if err != nil {
		return err
	}
	defer c.Close()
	_, err = c.upload(data)
	return err
}

// Signal signals a command's process group.
func (s Sandbox) Signal(ctx context.Context, pid uint32, sig syscall.Signal) error {
	_, err := s.do(ctx, &api.Operation{Kind: &api.Operation_Signal{Signal: &api.CommandSignal{Pid: pid, Signal: uint32(sig)}}})
	return err
}

// Resize sets the size of a command's terminal.
func (s Sandbox) Resize(ctx context.Context, pid uint32, size *TerminalSize) error {
	_, err := s.do(ctx, &api.Operation{Kind: &api.Operation_Resize{Resize: &api.CommandResize{Pid: pid, Size: size}}})
	return err
}
