package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math"
	"reflect"
	"sync/atomic"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/vmm"
)

// spare is a VM that this process has made ready before it knew of a container. It serves one sandbox at most.
var spare *spareVM

type spareVM struct {
	config  vmm.Config
	guest   *guest
	onEvent atomic.Pointer[func(*api.Event)]
}

// DescribeSpare returns what KeepSpare needs to make a VM of the host's default size.
func (h Host) DescribeSpare() (string, error) {
	config, err := h.defaultVM()
	text, _ := json.Marshal(config) // It has nothing that could fail to encode.
	return string(text), err
}

// KeepSpare restores a VM for the process's first sandbox, and runs a container of its own there: an
// emulator translates each piece of code on first use, and that is most of a start. The channel is
// closed if the VM ends.
func KeepSpare(described string) (<-chan struct{}, error) {
	s := &spareVM{}
	if err := json.Unmarshal([]byte(described), &s.config); err != nil {
		return nil, err
	}
	t, err := templates.For(s.config)
	if err = errors.Join(err, t.RecentFailure()); err == nil {
		err = awaitTemplate(s.config)
	}
	if err != nil {
		return nil, err
	}
	exited := make(chan struct{}, 1)
	s.onEvent.Store(new(func(e *api.Event) {
		if e.GetExit() != nil {
			exited <- struct{}{}
		}
	}))
	if s.guest, err = startGuest(restoreOrBoot(s.config, &t), func(e *api.Event) { (*s.onEvent.Load())(e) }); err != nil {
		return nil, err
	}
	spare = s
	return s.guest.done, s.guest.rehearse(exited)
}

func (g *guest) rehearse(exited <-chan struct{}) error {
	ctx, ref := g.life, &api.ContainerRef{Container: math.MaxUint32}
	if err := g.waitReady(ctx); err != nil {
		return err
	}
	output, err := g.openStream(ctx)
	if err != nil {
		return err
	}
	defer output.Close()
	request := &api.CreateContainerRequest{Container: ref.Container, Spec: warmUpSpec(), Stdio: &api.Stdio{Stdout: output.id()}, Scratch: []string{"/tmp"}}
	if err := errors.Join(tell(ctx, g, g.agent.CreateContainer, request), tell(ctx, g, g.agent.StartContainer, ref)); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, output) // If the VM has gone, the last step says so.
	select {
	case <-exited:
	case <-ctx.Done():
	}
	return tell(ctx, g, g.agent.DeleteContainer, ref)
}

// takeSpare returns the spare VM, moved into the sandbox's cgroup. If that will not do, it ends it and returns nil.
func (s *Sandbox) takeSpare(config vmm.Config) *guest {
	taken := spare
	if spare = nil; taken == nil {
		return nil
	}
	g := taken.guest
	if s.config.Fork != nil || !reflect.DeepEqual(taken.config, config) || g.life.Err() != nil ||
		s.config.Cgroup.Add(g.vm.Pids()...) != nil || g.catchUp() != nil {
		g.close()
		return nil
	}
	taken.onEvent.Store(new(s.handle))
	return g
}

// catchUp allows for the host's clock having been set while the spare waited.
func (g *guest) catchUp() error {
	ctx, cancel := context.WithTimeout(g.life, restoreTimeout)
	defer cancel()
	return g.syncClock(ctx)
}
