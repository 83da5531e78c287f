package agent

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// operation is one request of a program on the host, from its start to the end of its stream.
type operation struct {
	*api.Operation
	agent     *agent
	container *container
	stream    *stream
	defaults  specs.Process
}

// Operate returns once the operation is under way.
func (a *agent) Operate(_ context.Context, r *api.OperateRequest) (_ *empty, err error) {
	o := &operation{Operation: r.Operation, agent: a}
	if o.container, err = a.container(r.Container); err != nil {
		return nil, err
	}
	if o.stream, err = a.streams.Load().get(r.Stream); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(r.Defaults, &o.defaults); err != nil {
		return nil, err
	}
	o.stream.closeOnHangup(o.stream.Stream)

	switch kind := o.GetKind().(type) {
	case *api.Operation_Start:
		// Before the reply, so that the guest is never saved with a command half started.
		cmd, err := o.start(r.Process, kind.Start)
		if err != nil {
			// The host has noted a process, and the program is still to be told why there is none.
			a.events.add(&api.Event{Event: &api.Event_Exit{Exit: &api.Exit{Process: r.Process, Status: statusNotStarted}}})
			go o.finish(err)
		} else {
			go func() { o.finish(cmd.follow(o)) }()
		}
	default:
		go func() { o.finish(o.run()) }()
	}
	return &empty{}, nil
}

func (o *operation) run() error {
	commands := &o.container.commands
	switch kind := o.GetKind().(type) {
	case *api.Operation_Read:
		return o.inContainer((*files).read)
	case *api.Operation_Write:
		return o.inContainer((*files).write)
	case *api.Operation_Stat:
		return o.inContainer((*files).stat)
	case *api.Operation_List:
		return o.inContainer((*files).list)
	case *api.Operation_MakeDir:
		return o.inContainer((*files).makeDir)
	case *api.Operation_Rename:
		return o.inContainer((*files).rename)
	case *api.Operation_Remove:
		return o.inContainer((*files).remove)
	case *api.Operation_Watch:
		return o.inContainer((*files).watch)
	case *api.Operation_Usage:
		return o.usage()
	case *api.Operation_Commands:
		return commands.list(o)
	case *api.Operation_Attach:
		return commands.attach(o, kind.Attach)
	case *api.Operation_Input:
		return commands.with(kind.Input.GetPid(), func(c *command) error { return c.input(o, kind.Input.GetClose()) })
	case *api.Operation_Signal:
		return commands.with(kind.Signal.GetPid(), func(c *command) error { return c.signal(unix.Signal(kind.Signal.GetSignal())) })
	case *api.Operation_Resize:
		return commands.with(kind.Resize.GetPid(), func(c *command) error { return c.resize(kind.Resize.GetSize()) })
	}
	return failure{unix.ENOSYS, "this sandbox's agent is too old for that; start a new sandbox"}
}

func (o *operation) send(f *api.Frame) error { return api.WriteFrame(o.stream, f) }

// receive writes out the data that the host sends, and fails unless all of it has arrived.
func (o *operation) receive(write func([]byte) error) error {
	for in := bufio.NewReader(o.stream); ; {
		f, err := api.ReadFrame(in)
		if err == nil && len(f.Data) > 0 {
			err = write(f.Data)
		}
		if err != nil || f.Done {
			return err
		}
	}
}

func (o *operation) finish(err error) {
	last := &api.Frame{Done: err == nil}
	if err != nil {
		var errno unix.Errno
		errors.As(err, &errno)
		last.Failure = &api.Failure{Errno: uint32(errno), Message: valid(fmt.Sprintf("%.4096s", err))}
	}
	_ = o.send(last) // If the host has hung up, there is nobody to tell.
	_ = o.stream.CloseWrite()
	_, _ = io.Copy(io.Discard, o.stream) // The host may be sending still, and reads only after that.
}

// failure is an error in words of its own, for which errno is the nearest cause.
type failure struct {
	errno unix.Errno
	text  string
}

func (f failure) Error() string { return f.text }
func (f failure) Unwrap() error { return f.errno }

// valid makes text fit for a string of the protocol.
func valid(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
