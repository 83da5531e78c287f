package wiring

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox/control"
)

var _ control.Operator = controlled{}

func (c controlled) IdleFor() time.Duration { return c.activity.IdleFor() }

func (c controlled) Operate(ctx context.Context, encoded []byte) (io.ReadWriteCloser, error) {
	operation := &api.Operation{}
	if err := proto.Unmarshal(encoded, operation); err != nil {
		return nil, err
	}
	all := c.containers()
	if c.config.Pod {
		return nil, errors.New("the sandbox is a pod; use kubectl")
	} else if len(all) == 0 {
		return nil, control.ErrNotRunning
	}
	target := all[0]
	stream, err := target.owner.Operate(ctx, operation.GetStart().GetArgs(), func(stream, process uint32) error {
		// As for an exec, so that it finds what the host has just written.
		if err := c.share.Sync(ctx); err != nil {
			return err
		}
		request := &api.OperateRequest{Container: target.id, Stream: stream, Process: process, Operation: operation}
		// Were the caller able to cut this short, a command could run that the log has as ended.
		return c.guest.Operate(context.WithoutCancel(ctx), request, c.network.WithSecrets(target.member.Plan.Guest.Process))
	})
	if err != nil {
		return nil, forClient(err)
	}
	return stream, nil
}
