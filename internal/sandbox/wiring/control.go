package wiring

import (
	"context"
	"errors"
	"net"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/sandbox/mounts"
	"github.com/agentbox/agentbox/internal/sandbox/save"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/policy"
)

// controlled is a sandbox as its control socket sees it.
type controlled struct{ *Box }

func (c controlled) Status() control.Status {
	state := c.sandbox.State()
	status := control.Status{
		Running: c.guest.Err() == nil, Suspended: state == sandbox.Suspended, SetupEnds: c.policy.SetupEnds(), Policy: c.policy.Current().Summary(),
	}
	status.Ports = c.network.Published()
	if status.Running && c.guest.DiskFull() {
		status.Paused = sandbox.DiskFullReason
	}
	return status
}

func (c controlled) Flush() error                     { return errors.Join(c.share.FlushGuards(), c.audit.Flush()) }
func (c controlled) Apply(change policy.Change) error { return c.policy.Apply(change) }
func (c controlled) Seal() error                      { return c.policy.Seal("the host asked") }

func (c controlled) Publish(p control.Port) (control.Port, error) { return c.network.Publish(p) }

func (c controlled) Relay(ctx context.Context, port uint16, peer net.Conn, connected func()) error {
	return c.network.Relay(ctx, port, peer, connected)
}

func (c controlled) Suspend(ctx context.Context) error { return forClient(c.sandbox.Suspend(ctx)) }
func (c controlled) Resume(ctx context.Context) error  { return forClient(c.sandbox.Resume(ctx)) }

func (c controlled) Save(ctx context.Context, name string, report func(control.Progress)) (control.Saved, error) {
	source := save.Source{Guest: c.guest, Share: c.share, Describe: c.describe, Sealed: func() bool { return !c.policy.Current().InSetup() }}
	writer := save.NewWriter(snapshot.HostStore, name, source, report)
	frozenFor, err := c.sandbox.Save(ctx, writer)
	if err := errors.Join(forClient(err), writer.Close()); err != nil {
		return control.Saved{}, err
	}
	c.audit.Add(audit.Record{Source: audit.Host, Kind: audit.KindPolicy, Action: audit.ActionSnapshot, Reason: "saved as " + name})
	return control.Saved{Size: writer.Size(), Paused: frozenFor}, nil
}

// forClient words the refusal of a sandbox that has stopped as the command does for one that is gone.
func forClient(err error) error {
	if errors.Is(err, sandbox.ErrStopped) {
		return control.ErrNotRunning
	}
	return err
}

func (c controlled) describe(ctx context.Context) (info snapshot.Info, plans []*mounts.Plan, err error) {
	config := c.config
	info.Origin = snapshot.Origin{ID: config.Container.ID, Name: config.Name, Namespace: config.Container.Namespace, Pod: config.Pod, PodNamespace: config.PodNamespace}
	info.Machine = c.vm.Machine()
	if ca := c.secrets.CA; ca != nil {
		info.CA = ca.DER()
	}
	for _, each := range c.containers() {
		m := each.member
		image, err := config.imageOf(ctx, m)
		if err != nil {
			return info, nil, err
		}
		info.Containers = append(info.Containers, snapshot.Container{
			Number: each.id, Name: m.Name, Image: image.Name, ImageID: image.ID, Args: m.Plan.Guest.Process.Args, Cwd: m.Plan.Guest.Process.Cwd,
			Terminal: each.terminal, Privileged: m.Plan.Privileged,
		})
		plans = append(plans, each.mounts)
	}
	return info, plans, nil
}
