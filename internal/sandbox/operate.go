package sandbox

import (
	"context"

	"github.com/agentbox/agentbox/internal/sandbox/guest"
)

// Operate opens a stream, and has join tell the guest which operation to join it to. If that starts a command, the
// command is counted and logged like an exec, under the number that join is given. join must not call the sandbox.
func (c *Container) Operate(ctx context.Context, command []string, join func(stream, process uint32) error) (stream *Stream, err error) {
	s := c.sandbox
	err = c.command(ctx, "a program used it", func() (err error) {
		if stream, err = s.openStream(ctx); err != nil {
			return err
		}
		if len(command) == 0 {
			err = join(stream.StreamID(), 0)
		} else {
			id := s.newID()
			_, err = c.startProcess(ctx, id, command, IO{}, func(guest.Stdio) error { return join(stream.StreamID(), id) })
		}
		if err != nil {
			stream.Close()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return stream, nil
}
