package launch

import (
	"encoding/json"
	"errors"
	"io"
	"math"
	"reflect"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/host/cgroup"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/vmm"
)

// spare is a VM that this process has made ready before it knew of a container. It serves one sandbox at most.
var spare *spareVM

type spareVM struct {
	config vmm.Config
	guest  *guest.Guest
	// keepOnFullDisk must be called before the VM has anyone's work in it.
	keepOnFullDisk func()
}

// DescribeSpare returns what KeepSpare needs to make a VM of the host's default size.
func (h Host) DescribeSpare() (string, error) {
	config, err := h.defaultVM()
	text, _ := json.Marshal(config) // It has nothing that could fail to encode.
	return string(text), err
}

// KeepSpare restores and warms up a VM for the process's first sandbox. The channel is closed if the VM ends.
func KeepSpare(described string) (<-chan struct{}, error) {
	s := &spareVM{}
	if err := json.Unmarshal([]byte(described), &s.config); err != nil {
		return nil, err
	}
	template, err := templates.For(s.config)
	if err := errors.Join(err, template.RecentFailure()); err != nil {
		return nil, err
	}
	if err := awaitTemplate(s.config); err != nil {
		return nil, err
	}
	if s.guest, err = guest.Start(restore(s.config, template, initialize(s.config))); err != nil {
		return nil, err
	}
	s.keepOnFullDisk = stopOnFullDisk(s.guest)
	spare = s
	return s.guest.Done(), warmUp(s.guest)
}

// warmUp runs a container of its own. An emulator translates each piece of code on first use, and that is most of a start.
func warmUp(g *guest.Guest) error {
	const id = math.MaxUint32
	ctx, exited := g.Life(), make(chan struct{}, 1)
	defer g.Subscribe(guest.Events{Exit: func(uint32, uint32) { exited <- struct{}{} }})()
	output, err := g.OpenStream(ctx)
	if err != nil {
		return err
	}
	defer output.Close()
	request := &api.CreateContainerRequest{Container: id, Scratch: []string{"/tmp"}}
	if err := g.CreateContainer(ctx, request, warmUpSpec(), guest.Stdio{Stdout: output.StreamID()}); err != nil {
		return err
	}
	if err := g.StartContainer(ctx, id); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, output) // If the VM has gone, the last step says so.
	select {
	case <-exited:
	case <-ctx.Done():
	}
	return g.DeleteContainer(ctx, id)
}

// takeSpare returns the spare VM, moved into a cgroup. If that will not do, it ends it and returns nil.
func takeSpare(wanted *vmm.Config, group *cgroup.Group) *guest.Guest {
	taken := spare
	if taken == nil {
		return nil
	}
	spare = nil
	g := taken.guest
	if !reflect.DeepEqual(&taken.config, wanted) || moveSpare(g, group) != nil {
		g.Close()
		return nil
	}
	taken.keepOnFullDisk()
	return g
}

func moveSpare(g *guest.Guest, group *cgroup.Group) error {
	if err := g.Err(); err != nil {
		return err
	}
	if err := group.Add(g.Pids()...); err != nil {
		return err
	}
	// The host's clock may have been set while the spare waited.
	ctx, cancel := g.Clock().WithTimeout(g.Life(), restoreTimeout)
	defer cancel()
	return g.SyncClock(ctx)
}
