package sandbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// Signal signals the process, or with all, every process in its container. SIGKILL for a
// container's first process returns at once, and works whatever the guest does.
func (p *Process) Signal(ctx context.Context, sig unix.Signal, all bool) error {
	if sig == unix.SIGKILL || sig == unix.SIGTERM || sig == unix.SIGINT || sig == unix.SIGQUIT {
		p.signalled.Store(true)
	}
	if p.hasExited() {
		return errFinished
	}
	s, g := p.container.sandbox, p.container.sandbox.guest
	request := &api.SignalRequest{Process: p.id, Signal: uint32(sig), All: all}
	fatal := sig == unix.SIGKILL && p.id == p.container.id
	switch {
	case !isClosed(g.ready) && !p.signalled.Load():
		return errIncomplete
	case !isClosed(g.ready), fatal && g.isSuspended() && len(s.liveContainers()) == 1:
		g.stop(errShutDown) // There would be nothing left to resume it for.
		return nil
	case fatal:
		p.killing.Do(func() { go p.kill(request) })
		return nil
	}
	// Engines follow an unheeded SIGTERM with SIGKILL only once this has returned. The signal may take longer, if the
	// sandbox is being saved or resumed.
	sent := make(chan error, 1)
	go func() {
		err := g.wake(g.life, "there was a signal for it")
		if err == nil {
			err = tell(g.life, g, g.agent.Signal, request)
		}
		sent <- err
	}()
	ctx, cancel := context.WithTimeout(ctx, killGrace)
	defer cancel()
	var err error
	select {
	case err = <-sent:
	case <-ctx.Done():
		err = ctx.Err()
	}
	switch {
	case err == nil:
		return nil
	case errdefs.IsNotFound(err) || g.life.Err() != nil && !p.hasExited():
		return errFinished
	case g.life.Err() != nil || errors.Is(err, context.DeadlineExceeded):
		// The signal ended the VM, or is on its way. As with kill(2), sending it is all that is promised.
		return nil
	}
	return err
}

func (p *Process) kill(request *api.SignalRequest) {
	g := p.container.sandbox.guest
	_ = g.wake(g.life, "there was a signal for it") // If it stays suspended, it does not obey.
	ctx, cancel := context.WithTimeout(context.Background(), killGrace)
	defer cancel()
	_ = tell(ctx, g, g.agent.Signal, request) // Only the exit counts.
	select {
	case <-p.exited:
	case <-ctx.Done():
		g.stop(fmt.Errorf("the guest did not obey SIGKILL within %v", killGrace))
	}
}
