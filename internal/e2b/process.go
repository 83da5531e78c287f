package e2b

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"math"
	"syscall"
	"time"

	"github.com/agentbox/agentbox/internal/e2b/envd"
	"github.com/agentbox/agentbox/internal/fleet"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
)

type sendEvent = func(*envd.ProcessResponse) error

func processKeepalive() *envd.ProcessResponse {
	return &envd.ProcessResponse{Event: &envd.ProcessEvent{Event: &envd.ProcessEvent_Keepalive{Keepalive: &envd.Empty{}}}}
}

func terminalSize(t *envd.Terminal) (*inside.TerminalSize, error) {
	size := &inside.TerminalSize{Rows: t.GetSize().GetRows(), Columns: t.GetSize().GetCols()}
	if max(size.Rows, size.Columns) > math.MaxUint16 {
		return nil, invalidf("a terminal has at most %d rows and columns", math.MaxUint16)
	}
	return size, nil
}

func start(ctx context.Context, s *fleet.Session, r *envd.StartRequest, send sendEvent) (err error) {
	program := r.GetProcess()
	c := inside.Command{
		Args: append([]string{program.GetCmd()}, program.GetArgs()...), Env: map[string]string{}, Dir: program.GetCwd(),
		Stdin: r.Stdin == nil || *r.Stdin, Tag: r.GetTag(),
	}
	maps.Copy(c.Env, s.Env)
	maps.Copy(c.Env, program.GetEnvs())
	if program.GetCmd() == "/bin/bash" { // The SDK names it for every command.
		c.Fallback = "/bin/sh"
	}
	if r.Pty != nil {
		if c.Terminal, err = terminalSize(r.Pty); err != nil {
			return err
		}
	}
	// As at E2B, the time-out of the call is also the command's, even if the client disconnects.
	if deadline, ok := ctx.Deadline(); ok {
		c.Timeout = max(time.Until(deadline), 1)
	}
	p, err := s.Start(ctx, c)
	if err != nil {
		return err
	}
	return follow(p, send)
}

func attach(ctx context.Context, s *fleet.Session, r *envd.ProcessRequest, send sendEvent) error {
	pid, err := selectProcess(ctx, s, r.Process)
	if err != nil {
		return err
	}
	p, err := s.Attach(ctx, pid)
	if err != nil {
		return err
	}
	return follow(p, send)
}

type writerFunc func([]byte) error

func (f writerFunc) Write(b []byte) (int, error) { return len(b), f(b) }

func follow(p *inside.Process, send sendEvent) error {
	defer p.Close()
	event := func(e *envd.ProcessEvent) error { return send(&envd.ProcessResponse{Event: e}) }
	data := func(d *envd.ProcessEvent_Data) error {
		return event(&envd.ProcessEvent{Event: &envd.ProcessEvent_Data_{Data: d}})
	}
	if err := event(&envd.ProcessEvent{Event: &envd.ProcessEvent_Start_{Start: &envd.ProcessEvent_Start{Pid: p.Pid}}}); err != nil {
		return err
	}
	exit, err := p.Wait(writerFunc(func(b []byte) error {
		if p.Terminal {
			return data(&envd.ProcessEvent_Data{Output: &envd.ProcessEvent_Data_Pty{Pty: b}})
		}
		return data(&envd.ProcessEvent_Data{Output: &envd.ProcessEvent_Data_Stdout{Stdout: b}})
	}), writerFunc(func(b []byte) error {
		return data(&envd.ProcessEvent_Data{Output: &envd.ProcessEvent_Data_Stderr{Stderr: b}})
	}))
	if err != nil {
		return err
	} else if exit.TimedOut {
		return fmt.Errorf("the command was killed at its time-out: %w", context.DeadlineExceeded)
	}
	code := int32(min(exit.Status, math.MaxUint8))
	end := &envd.ProcessEvent_End{ExitCode: code, Exited: true, Status: fmt.Sprint("exit status ", code)}
	if exit.Signal != 0 {
		end = &envd.ProcessEvent_End{ExitCode: -1, Status: fmt.Sprint("signal: ", syscall.Signal(exit.Signal))}
	}
	if end.ExitCode != 0 {
		end.Error = &end.Status
	}
	return event(&envd.ProcessEvent{Event: &envd.ProcessEvent_End_{End: end}})
}

func selectProcess(ctx context.Context, s *fleet.Session, selector *envd.Selector) (pid uint32, err error) {
	tag := selector.GetTag()
	if tag == "" {
		return selector.GetPid(), nil
	}
	all, err := s.Commands(ctx)
	if err != nil {
		return 0, err
	}
	for _, c := range all {
		if c.Tag == tag {
			return c.Pid, nil
		}
	}
	return 0, &inside.Error{Errno: syscall.ESRCH, Text: fmt.Sprintf("no command with the tag %.80q is running", tag)}
}

func withProcess(ctx context.Context, s *fleet.Session, selector *envd.Selector, do func(pid uint32) error) (*envd.Empty, error) {
	pid, err := selectProcess(ctx, s, selector)
	if err == nil {
		err = do(pid)
	}
	return &envd.Empty{}, err
}

func listCommands(ctx context.Context, s *fleet.Session, _ *envd.Empty) (*envd.ProcessList, error) {
	all, err := s.Commands(ctx)
	list := &envd.ProcessList{}
	for _, c := range all {
		if len(c.Args) > 0 {
			program := &envd.Program{Cmd: c.Args[0], Args: c.Args[1:], Envs: c.Env, Cwd: optional(c.Dir)}
			list.Processes = append(list.Processes, &envd.ProcessList_Item{Config: program, Pid: c.Pid, Tag: optional(c.Tag)})
		}
	}
	return list, err
}

func optional(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

func resize(ctx context.Context, s *fleet.Session, r *envd.ResizeRequest) (*envd.Empty, error) {
	size, err := terminalSize(r.Pty)
	if err != nil {
		return nil, err
	}
	return withProcess(ctx, s, r.Process, func(pid uint32) error { return s.Resize(ctx, pid, size) })
}

func sendInput(ctx context.Context, s *fleet.Session, r *envd.InputRequest) (*envd.Empty, error) {
	data := append(r.GetInput().GetStdin(), r.GetInput().GetPty()...)
	return withProcess(ctx, s, r.Process, func(pid uint32) error { return s.Input(ctx, pid, bytes.NewReader(data), false) })
}

func closeStdin(ctx context.Context, s *fleet.Session, r *envd.ProcessRequest) (*envd.Empty, error) {
	return withProcess(ctx, s, r.Process, func(pid uint32) error { return s.Input(ctx, pid, bytes.NewReader(nil), true) })
}

func sendSignal(ctx context.Context, s *fleet.Session, r *envd.SignalRequest) (*envd.Empty, error) {
	if r.Signal < 1 || r.Signal > 64 {
		return nil, invalidf("a signal is SIGNAL_SIGTERM, SIGNAL_SIGKILL, or a number from 1 to 64")
	}
	return withProcess(ctx, s, r.Process, func(pid uint32) error { return s.Signal(ctx, pid, syscall.Signal(r.Signal)) })
}
