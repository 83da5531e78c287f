package network

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"reflect"
	"slices"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/workspace/share"
)

const (
	hostsPath      = "/etc/hosts"
	resolvConfPath = "/etc/resolv.conf"
	maxFileSize    = 1 << 20
)

// Files are a container's hosts file and resolv.conf. The guest has copies, and the gateway decides by the originals.
type Files struct {
	container uint32
	sources   map[string]*share.Source
	// Hostname, if set, is added to the guest's hosts file.
	Hostname string
	// sent has the contents that the guest's copies were made from.
	sent map[string][]byte
}

// NewFiles takes the files by their paths in the container.
func NewFiles(container uint32, sources map[string]*share.Source) *Files {
	return &Files{container: container, sources: sources, sent: map[string][]byte{}}
}

// Copies returns the copies to create the container with. Without it, the next Sync sends them.
func (f *Files) Copies() (copies []*api.Copy, err error) {
	for _, path := range slices.Sorted(maps.Keys(f.sources)) {
		if f.sent[path], err = f.sources[path].Read(maxFileSize); err != nil {
			return nil, err
		}
		copies = append(copies, f.guestCopy(path, f.sent[path]))
	}
	return copies, nil
}

func (f *Files) guestCopy(path string, content []byte) *api.Copy {
	if path == resolvConfPath {
		content = gateway.GuestResolvConf(content)
	} else if f.Hostname != "" {
		content = fmt.Appendf(slices.Clip(content), "\n127.0.1.1 %s\n", f.Hostname)
	}
	return &api.Copy{Path: path, Content: content}
}

// Add has Sync keep up the files of a container that the guest has.
func (n *Network) Add(f *Files) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.files = append(n.files, f)
}

// Remove undoes Add, if there was one.
func (n *Network) Remove(f *Files) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.files = slices.DeleteFunc(n.files, func(other *Files) bool { return other == f })
}

// reading is what one of a container's files holds now.
type reading struct {
	of      *Files
	path    string
	content []byte
}

// readFiles leaves out a file that is being deleted, or has outgrown its limit. The guest's copy of that stands.
func (n *Network) readFiles() (all []reading) {
	n.mu.Lock()
	files := slices.Clone(n.files)
	n.mu.Unlock()
	for _, f := range files {
		for path, source := range f.sources {
			if content, err := source.Read(maxFileSize); err == nil {
				all = append(all, reading{f, path, content})
			}
		}
	}
	return all
}

// forGateway returns the oldest container's file. In a pod that is the pod's own, which one container that mounts
// another must not change for the rest.
func forGateway(readings []reading, path string) ([]byte, bool) {
	i := slices.IndexFunc(readings, func(r reading) bool { return r.path == path })
	if i < 0 {
		return nil, false
	}
	return readings[i].content, true
}

// Sync brings the gateway and the guest up to date with the container's namespace, its hosts file and its resolver.
// Engines change these at any time: after Create, and whenever a network is connected or a peer joins it.
//
// The sandbox must have admitted the caller, so that nobody waits here for a guest that is suspended.
func (n *Network) Sync(ctx context.Context) error {
	if err := n.syncing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer n.syncing.Release(1)
	addresses, routers, err := n.namespace.addressing()
	if err != nil {
		return err
	}
	readings := n.readFiles()
	// The gateway first, so that it knows of whatever the guest tries next.
	n.syncGateway(addresses, readings)
	if err := n.syncInterface(ctx, addresses, routers); err != nil {
		return fmt.Errorf("set up the guest's network: %w", err)
	}
	for _, r := range readings {
		if sent, ok := r.of.sent[r.path]; ok && bytes.Equal(sent, r.content) {
			continue
		}
		if err := n.config.Guest.RefreshCopy(ctx, r.of.container, r.of.guestCopy(r.path, r.content)); err != nil {
			return fmt.Errorf("refresh the guest's %s: %w", r.path, err)
		}
		r.of.sent[r.path] = r.content
	}
	return nil
}

func (n *Network) syncGateway(addresses []netip.Prefix, readings []reading) {
	view, found := gateway.Network{Addresses: addresses}, false
	view.Hosts, _ = forGateway(readings, hostsPath)
	view.ResolvConf, found = forGateway(readings, resolvConfPath)
	if !found {
		// The image's own file is the guest's to change, so it cannot choose where queries go.
		view.ResolvConf, _ = os.ReadFile(resolvConfPath) // Without one, no name resolves.
	}
	if !reflect.DeepEqual(view, n.toGateway) {
		n.gateway.SetNetwork(view)
		n.toGateway = view
	}
}

func (n *Network) syncInterface(ctx context.Context, addresses []netip.Prefix, routers []netip.Addr) error {
	want := guest.Network{Addresses: addresses, Routers: routers}
	for _, port := range n.config.Policy().LoopbackPorts() {
		want.LoopbackForwards = append(want.LoopbackForwards, netip.AddrPortFrom(gateway.LoopbackAddr, port))
	}
	if len(want.LoopbackForwards) > 0 && !slices.ContainsFunc(addresses, func(p netip.Prefix) bool { return p.Addr().Is4() }) {
		want.Addresses = append(slices.Clip(addresses), hostNetworkAddress) // The guest needs some address to call from.
	}
	if reflect.DeepEqual(want, n.toGuest) {
		return nil
	}
	if err := n.config.Guest.SetNetwork(ctx, want); err != nil {
		return err
	}
	n.toGuest = want
	return nil
}
