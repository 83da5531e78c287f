package gateway

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/network/gateway/names"
)

// resolverAddr stands in for nameservers that the guest could not address. Any
// other address would do as well, since the gateway answers port 53 on all.
var resolverAddr = netip.MustParseAddr("192.0.0.53")

// GuestResolvConf returns the guest's copy of the container's resolv.conf. A
// nameserver on loopback would be the guest's own, so it is replaced.
func GuestResolvConf(host []byte) []byte { return names.ReplaceLocalServers(host, resolverAddr) }

// Network is how the engine has set the container's network up.
type Network struct {
	// Addresses are the guest's, which are the container's own.
	Addresses []netip.Prefix
	// Hosts and ResolvConf are the host's copies of those files. They are
	// trusted, so they must not be ones that the guest can write.
	Hosts, ResolvConf []byte
}

// network is a parsed Network. It is immutable.
type network struct {
	addrs  []netip.Addr
	hosts  names.Hosts
	resolv names.ResolvConf
}

// SetNetwork replaces what the gateway knows of the container's network.
func (g *Gateway) SetNetwork(n Network) {
	parsed := &network{hosts: names.ParseHosts(n.Hosts), resolv: names.ParseResolvConf(n.ResolvConf)}
	for _, prefix := range n.Addresses {
		parsed.addrs = append(parsed.addrs, prefix.Addr().Unmap())
	}
	g.network.Store(parsed)
	g.ingress.refresh()
}

func (n *network) owns(addr netip.Addr) bool { return slices.Contains(n.addrs, addr) }

func (n *network) hasIPv4() bool { return slices.ContainsFunc(n.addrs, netip.Addr.Is4) }

func (n *network) hasIPv6() bool {
	return slices.ContainsFunc(n.addrs, func(a netip.Addr) bool { return a.Is6() && a.IsGlobalUnicast() })
}

// NodeAddrs returns the addresses of the caller's network namespace, for
// [policy.Request.Node].
func NodeAddrs() ([]netip.Addr, error) {
	found, err := net.InterfaceAddrs()
	var addrs []netip.Addr
	for _, a := range found {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs, err
}

// nodeAddrs caches NodeAddrs, which is too slow to call for each connection.
type nodeAddrs struct {
	mu    sync.Mutex
	addrs []netip.Addr
	read  time.Time
}

// list returns the node's addresses, for judging addr. If they cannot be read,
// addr is taken to be among them.
func (n *nodeAddrs) list(host Host, addr netip.Addr) []netip.Addr {
	n.mu.Lock()
	defer n.mu.Unlock()
	if time.Since(n.read) > time.Second {
		addrs, err := host.NodeAddrs()
		if err != nil {
			return append(slices.Clip(n.addrs), addr)
		}
		n.addrs, n.read = addrs, time.Now()
	}
	return n.addrs
}
