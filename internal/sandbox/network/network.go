// Package network gives a sandbox its network: the container's namespace on the host, the gateway between that
// and the guest, and the guest's copies of its addresses and name files.
package network

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/containerd/log"
	"golang.org/x/sync/semaphore"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/internal/network/jailed"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/oci"
	"github.com/agentbox/agentbox/policy"
)

// Config describes a sandbox's network.
type Config struct {
	Sandbox *sandbox.Sandbox
	Guest   *guest.Guest
	// Plan is the first container's. Its network namespace becomes the sandbox's.
	Plan *oci.Plan
	// Policy returns the one in force.
	Policy  func() *policy.Policy
	Host    policy.NetworkConfig
	Secrets Secrets
	Log     func(audit.Record)
	// PublishOnly says that the guest's listeners open no port by themselves, whatever ingress lists.
	PublishOnly bool
	// Ask is [gateway.Config.Ask].
	Ask func(context.Context, policy.Question) (once bool, err error)
}

// Network is a sandbox's network. It is safe for concurrent use.
type Network struct {
	config    Config
	namespace *namespace
	gateway   *jailed.Gateway
	published published
	// ending says that the gateway has been asked to end.
	ending atomic.Bool

	// syncing is held by Sync. It guards what the gateway and the guest were last told, in the Files too.
	syncing   *semaphore.Weighted
	toGateway gateway.Network
	toGuest   guest.Network

	mu sync.Mutex
	// files are those of the containers, oldest first.
	files []*Files
}

// Main never returns if this process was started as a gateway, and does nothing otherwise.
func Main() { jailed.Main() }

// Open opens the namespace and starts the gateway.
func Open(c Config) (_ *Network, err error) {
	n := &Network{config: c, syncing: semaphore.NewWeighted(1)}
	if n.namespace, err = openNamespace(c.Plan); err != nil {
		return nil, err
	}
	n.gateway, err = jailed.Start(gateway.Config{
		Policy: c.Policy(), NIC: c.Guest.NIC(), InNamespace: n.namespace.do, HostNetwork: n.namespace.isHost(),
		Network: c.Host, CA: c.Secrets.CA, Secrets: c.Secrets.vault,
		DialGuestLoopback: n.dialGuestLoopback,
		Wake:              func(ctx context.Context) error { return c.Sandbox.Wake(ctx, "a peer connected, or sent to it") },
		Ask:               c.Ask,
		Observe:           func(e gateway.Event) { c.Log(recordOf(e)) },
	})
	if err != nil {
		n.namespace.close()
		return nil, err
	}
	if !c.PublishOnly {
		c.Guest.Subscribe(guest.Events{Listeners: n.setListeners})
	}
	go n.watchGateway()
	return n, nil
}

// watchGateway stops the VM if the gateway dies. It returns when the gateway ends, at Close at the latest.
func (n *Network) watchGateway() {
	switch err := n.gateway.Err(); {
	case !n.ending.Load():
		n.config.Guest.Stop(err)
	case err != nil: // The guest may still have output to deliver.
		log.L.WithError(err).Warn("the gateway did not end cleanly")
	}
}

func (n *Network) dialGuestLoopback(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
	stream, err := n.config.Sandbox.Connect(ctx, func(stream uint32) error { return n.config.Guest.Dial(ctx, stream, to) })
	if err != nil {
		return nil, err
	}
	return stream, nil
}

func (n *Network) setListeners(claimed []guest.Listener) {
	listeners := make([]gateway.Listener, len(claimed))
	for i, l := range claimed {
		listeners[i] = gateway.Listener{UDP: l.UDP, Addr: l.Addr}
	}
	n.gateway.SetListeners(listeners)
}

// Is reports whether a container asks for this network.
func (n *Network) Is(plan *oci.Plan) bool { return plan == n.config.Plan || n.namespace.is(plan) }

// InNamespace runs f on a thread that is in the container's network namespace.
func (n *Network) InNamespace(f func() error) error { return n.namespace.do(f) }

// SetPolicy replaces the gateway's policy, and ends whatever the new one does not allow.
func (n *Network) SetPolicy(p *policy.Policy) { n.gateway.SetPolicy(p) }

// InUse reports whether a connection is open, or there has been allowed traffic since the last call.
func (n *Network) InUse() bool { return n.gateway.InUse() || n.published.open.Load() > 0 }

// ReplaceNIC keeps the connections.
func (n *Network) ReplaceNIC(nic net.Conn) { n.gateway.Replug(nic) }

// Drain lets no connection start, and returns once those that are open have delivered what the guest sent, or ctx has ended.
func (n *Network) Drain(ctx context.Context) {
	n.ending.Store(true)
	n.gateway.Drain(ctx)
}

// Disconnect resets every connection, and leaves the guest no network.
func (n *Network) Disconnect() {
	n.ending.Store(true)
	n.gateway.Close()
	n.published.close()
}

// Close disconnects the guest, and releases the namespace.
func (n *Network) Close() {
	n.Disconnect()
	n.published.workers.Wait()
	n.namespace.close()
}

func recordOf(e gateway.Event) audit.Record {
	r := audit.Record{
		Source: audit.Host, Kind: audit.Kind(e.Kind), Verdict: audit.Verdict(e.Decision.Verdict.String()),
		Host: e.Request.Host(), Port: e.Request.Port, UDP: e.Request.Protocol == policy.UDP,
		Method: e.Request.Method, Path: e.Request.Path, Secret: e.Secret, Closed: e.Closed,
		Rule: e.Decision.Rule, Reason: e.Decision.Reason, Fix: e.Decision.Fix.String(), Private: e.Decision.Private,
	}
	if e.Kind == gateway.KindDNS && e.Decision.Ask {
		r.Verdict = audit.Ask
	}
	switch op := e.Request.Operation; op.Kind {
	case policy.OpPush:
		r.Ref, r.Old, r.New = op.Name, op.Old, op.New
	case policy.OpMutation:
		r.Mutation = op.Name
	case policy.OpTool:
		r.Tool = op.Name
	}
	if e.Kind == gateway.KindListen {
		r.Kind, r.Inbound = audit.KindConnect, true
	}
	if e.Request.Name.IsValid() && e.Request.Addr.IsValid() {
		r.Address = e.Request.Addr.String()
	}
	if e.Status != 0 {
		r.Status = &e.Status
	}
	if e.Err != nil {
		r.Error = e.Err.Error()
	}
	return r
}
