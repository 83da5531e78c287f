package guest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
)

// This file has the agent's requests. agent/api/agent.proto says what each does.

const (
	// These are shorter than callTimeout, since killing a container of a pod waits for them.
	freezeTimeout = time.Minute
	thawTimeout   = 30 * time.Second
	maxStatsSize  = 64 << 10
)

// Stdio names a process's streams. Zero stands for /dev/null.
type Stdio struct{ Stdin, Stdout, Stderr uint32 }

func (s Stdio) message() *api.Stdio {
	return &api.Stdio{Stdin: s.Stdin, Stdout: s.Stdout, Stderr: s.Stderr}
}

// CreateContainer completes the request with spec and stdio, and sends it.
func (g *Guest) CreateContainer(ctx context.Context, request *api.CreateContainerRequest, spec *specs.Spec, stdio Stdio) (err error) {
	if request.Spec, err = json.Marshal(spec); err != nil {
		return err
	}
	request.Stdio = stdio.message()
	return send(ctx, g, api.AgentClient.CreateContainer, request)
}

// StartContainer runs a container's main process.
func (g *Guest) StartContainer(ctx context.Context, container uint32) error {
	return send(ctx, g, api.AgentClient.StartContainer, &api.ContainerRef{Container: container})
}

// PauseContainer pauses or unpauses one container's processes.
func (g *Guest) PauseContainer(ctx context.Context, container uint32, paused bool) error {
	return send(ctx, g, api.AgentClient.FreezeContainer, &api.FreezeContainerRequest{Container: container, Frozen: paused})
}

// UpdateContainer changes a container's limits.
func (g *Guest) UpdateContainer(ctx context.Context, container uint32, limits *specs.LinuxResources) error {
	data, err := json.Marshal(limits)
	if err != nil {
		return err
	}
	return send(ctx, g, api.AgentClient.UpdateContainer, &api.UpdateContainerRequest{Container: container, Resources: data})
}

// ContainerStats returns what the guest claims that a container uses.
func (g *Guest) ContainerStats(ctx context.Context, container uint32) (*stats.Metrics, error) {
	reply, err := call(ctx, g, api.AgentClient.ContainerStats, &api.ContainerRef{Container: container})
	if err != nil {
		return nil, err
	}
	metrics := &stats.Metrics{}
	if len(reply.Metrics) > maxStatsSize || (proto.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(reply.Metrics, metrics) != nil {
		return nil, errors.New("the guest sent malformed statistics")
	}
	return metrics, nil
}

// DeleteContainer removes a container, if the guest has it.
func (g *Guest) DeleteContainer(ctx context.Context, container uint32) error {
	err := send(ctx, g, api.AgentClient.DeleteContainer, &api.ContainerRef{Container: container})
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}

// Exec starts a further process in a container.
func (g *Guest) Exec(ctx context.Context, container, process uint32, spec *specs.Process, stdio Stdio) error {
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return send(ctx, g, api.AgentClient.Exec, &api.ExecRequest{Container: container, Process: process, Spec: data, Stdio: stdio.message()})
}

// Signal signals a process, or with all, every process in its container.
func (g *Guest) Signal(ctx context.Context, process uint32, sig unix.Signal, all bool) error {
	return send(ctx, g, api.AgentClient.Signal, &api.SignalRequest{Process: process, Signal: uint32(sig), All: all})
}

// Resize sets the size of a process's terminal.
func (g *Guest) Resize(ctx context.Context, process, rows, columns uint32) error {
	return send(ctx, g, api.AgentClient.Resize, &api.ResizeRequest{Process: process, Rows: rows, Columns: columns})
}

// Freeze freezes all containers, so that the VM can be saved. Thaw must follow, whatever the result. A guest that
// is restored from here on answers to [Reconnect] with the token.
func (g *Guest) Freeze(token []byte) error {
	ctx, cancel := g.clock.WithTimeout(g.life, freezeTimeout)
	defer cancel()
	return send(ctx, g, api.AgentClient.Hold, &api.HoldRequest{Knock: token})
}

// Thaw sets the guest's clock, and undoes Freeze. If that fails it stops the VM.
func (g *Guest) Thaw() error {
	ctx, cancel := g.clock.WithTimeout(g.life, thawTimeout)
	defer cancel()
	sent := time.Now()
	err := send(ctx, g, api.AgentClient.Release, &api.ReleaseRequest{UnixNanos: sent.UnixNano()})
	if err != nil {
		g.stop(fmt.Errorf("thaw the sandbox's processes: %w", err))
		return err
	}
	syncIfDelayed(sent, g.stepClock(ctx))
	return nil
}

// Adopted is a container in a guest that has come from a snapshot.
type Adopted struct {
	Container uint32
	Hostname  string
}

// Adopt makes a guest from a snapshot this host's own, and gives the last of its containers new streams. It leaves
// the guest frozen, and without an address.
func (g *Guest) Adopt(ctx context.Context, containers []Adopted, stdio Stdio) error {
	request := &api.AdoptRequest{Entropy: entropy()}
	for _, c := range containers {
		request.Containers = append(request.Containers, &api.AdoptedContainer{Container: c.Container, Hostname: c.Hostname})
	}
	request.Containers[len(containers)-1].Stdio = stdio.message()
	return send(ctx, g, api.AgentClient.Adopt, request)
}

// Network is the configuration of the guest's interface.
type Network struct {
	Addresses []netip.Prefix
	Routers   []netip.Addr
	// LoopbackForwards get the connections that are made to their ports on the guest's loopback.
	LoopbackForwards []netip.AddrPort
}

// SetNetwork replaces the configuration of the guest's interface.
func (g *Guest) SetNetwork(ctx context.Context, n Network) error {
	return send(ctx, g, api.AgentClient.SetNetwork, &api.Network{Addresses: texts(n.Addresses), Routers: texts(n.Routers), LoopbackForwards: texts(n.LoopbackForwards)})
}

func texts[T fmt.Stringer](values []T) (out []string) {
	for _, v := range values {
		out = append(out, v.String())
	}
	return out
}

// RefreshCopy rewrites a file of which a container was given a copy.
func (g *Guest) RefreshCopy(ctx context.Context, container uint32, file *api.Copy) error {
	return send(ctx, g, api.AgentClient.RefreshCopy, &api.RefreshCopyRequest{Container: container, Copy: file})
}

// Dial joins a stream to a server on the guest's own loopback, which no packet can reach.
func (g *Guest) Dial(ctx context.Context, stream uint32, to netip.AddrPort) error {
	return send(ctx, g, api.AgentClient.Dial, &api.DialRequest{Stream: stream, Address: to.String()})
}

// Relay joins a stream to the client of a granted socket. The stream zero refuses the client.
func (g *Guest) Relay(ctx context.Context, stream, client uint32) error {
	return send(ctx, g, api.AgentClient.Relay, &api.RelayRequest{Client: client, Stream: stream})
}

// Hangup closes whatever the agent has joined a stream to.
func (g *Guest) Hangup(ctx context.Context, stream uint32) error {
	return send(ctx, g, api.AgentClient.Hangup, &api.HangupRequest{Stream: stream})
}

// AnswerSeal answers the guest's request for a seal. problem is empty for success.
func (g *Guest) AnswerSeal(ctx context.Context, problem string) error {
	return send(ctx, g, api.AgentClient.Sealed, &api.SealResult{Error: problem})
}

// CheckInodes has the guest of an older snapshot drop cached inodes if it is nearing its limit.
func (g *Guest) CheckInodes(ctx context.Context) error {
	return send(ctx, g, api.AgentClient.ShareInUse, &emptypb.Empty{})
}

// AnnounceChanges raises events in the guest for changes that the host has made to shared files.
func (g *Guest) AnnounceChanges(ctx context.Context, changes []*api.FileChange) error {
	return send(ctx, g, api.AgentClient.Announce, &api.FileChanges{Changes: changes})
}

// Invalidate tells the guest what it may keep of shared files.
func (g *Guest) Invalidate(ctx context.Context, mounts []*api.Invalidation) error {
	return send(ctx, g, api.AgentClient.Invalidate, &api.Invalidations{Mounts: mounts})
}

// SyncCache has the guest write out what belongs on a disk that outlasts it.
func (g *Guest) SyncCache(ctx context.Context) error {
	return send(ctx, g, api.AgentClient.SyncCache, &emptypb.Empty{})
}
