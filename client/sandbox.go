package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"time"

	"connectrpc.com/connect"

	"github.com/agentbox/agentbox/internal/e2b/envd"
)

const (
	maxOutput = 64 << 20
	// patience is for starting and for killing a command whose caller has given up.
	patience = 30 * time.Second
)

// Sandbox is a VM with one container in it. It is safe for concurrent use.
type Sandbox struct {
	client *Client
	id     string
}

// ID is for [Client.Connect], and is the sandbox's name for the agentbox command.
func (s *Sandbox) ID() string { return s.id }

func (s *Sandbox) transport() transport { return transport{s.client, s.id} }

// Result is what a command did.
type Result struct {
	Stdout, Stderr []byte
	// ExitCode is 128 plus the signal's number if one ended the command, or -1 if that came through the API.
	ExitCode int
}

// Run runs a script with bash, or with sh in an image that has no bash. A script that fails is not an error: see
// [Result.ExitCode]. If ctx ends, or the output passes 64 MiB, the command is killed, and the result has its output
// so far. What it has started with & goes on running after it.
func (s *Sandbox) Run(ctx context.Context, script string) (result Result, err error) {
	if ctx.Err() != nil {
		return result, context.Cause(ctx)
	}
	// The call outlasts ctx until the pid has come, which it takes to kill the command.
	call, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(patience, cancel) })()
	t := s.transport()
	stream, err := connect.NewClient[envd.StartRequest, envd.ProcessResponse](t, t.url(envd.Start), connect.WithReadMaxBytes(maxAnswer)).CallServerStream(call,
		connect.NewRequest(&envd.StartRequest{Process: &envd.Program{Cmd: "/bin/bash", Args: []string{"-c", script}}, Stdin: new(false)}))
	if err != nil {
		return result, fmt.Errorf("agentbox: %w", err)
	}
	defer stream.Close()
	var pid uint32
	if stream.Receive() {
		pid = stream.Msg().GetEvent().GetStart().GetPid()
	}
	defer context.AfterFunc(ctx, cancel)()
	for err == nil && stream.Receive() {
		event := stream.Msg().GetEvent()
		if end := event.GetEnd(); end != nil {
			result.ExitCode = int(end.ExitCode)
			return result, nil
		}
		result.Stdout, result.Stderr = append(result.Stdout, event.GetData().GetStdout()...), append(result.Stderr, event.GetData().GetStderr()...)
		if len(result.Stdout)+len(result.Stderr) > maxOutput {
			err = errors.New("the command wrote more than 64 MiB; send its output to a file")
		}
	}
	err = cmp.Or(err, context.Cause(ctx), stream.Err(), io.ErrUnexpectedEOF)
	cancel()
	if pid != 0 {
		s.killCommand(ctx, pid)
	}
	result.ExitCode = -1
	return result, fmt.Errorf("agentbox: %w", err)
}

func (s *Sandbox) killCommand(ctx context.Context, pid uint32) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	t := s.transport()
	// It fails if the command has ended, or its sandbox.
	_, _ = connect.NewClient[envd.SignalRequest, envd.Empty](t, t.url(envd.SendSignal)).CallUnary(ctx, connect.NewRequest(
		&envd.SignalRequest{Process: &envd.Selector{Selector: &envd.Selector_Pid{Pid: pid}}, Signal: envd.Signal_SIGNAL_SIGKILL}))
}

// WriteFile makes or overwrites a file in the sandbox, and makes the directories that it is in.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content io.Reader) error {
	// The content is the caller's to close.
	answer, err := s.transport().send(ctx, http.MethodPost, "/files?path="+url.QueryEscape(path), io.NopCloser(content))
	if err != nil {
		return err
	}
	defer answer.Close()
	_, err = io.Copy(io.Discard, io.LimitReader(answer, maxAnswer))
	return err
}

// Open streams a file of the sandbox's. If there is none, the error matches [fs.ErrNotExist].
func (s *Sandbox) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return s.transport().send(ctx, http.MethodGet, "/files?path="+url.QueryEscape(path), nil)
}

// Snapshot saves the sandbox's files, memory and processes as a template, from which any number of sandboxes can
// start. It replaces an earlier snapshot of that name. The sandbox carries on.
func (s *Sandbox) Snapshot(ctx context.Context, name string) error {
	if name == "" {
		return errors.New("agentbox: a snapshot needs a name")
	}
	return s.client.call(ctx, http.MethodPost, "/sandboxes/"+url.PathEscape(s.id)+"/snapshots", map[string]string{"name": name}, nil)
}

// Close kills the sandbox. It is not an error if that has ended already.
func (s *Sandbox) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), 4*patience)
	defer cancel()
	if err := s.client.call(ctx, http.MethodDelete, "/sandboxes/"+url.PathEscape(s.id), nil, nil); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
