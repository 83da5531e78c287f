package lab

import (
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync"

	"github.com/vishvananda/netns"
)

// Resolver is the address of the world's DNS server.
var Resolver = netip.MustParseAddr("198.51.100.53")

// Range is a block of the world's addresses.
type Range string

// The world's ranges. agentbox counts those that are reserved for documentation as public.
const (
	Public  Range = "203.0.113.0/24"
	Public6 Range = "2001:db8:1::/64"
	Private Range = "10.99.0.0/24"
)

// NodeAddress is an address of the lab's own that would be public on any other machine.
const NodeAddress = "198.18.0.1"

// World is a network namespace that plays the internet. It forwards nothing, and the only default
// route leads to it.
type World struct {
	CA        *CA
	namespace netns.NsHandle

	mu      sync.Mutex
	last    map[Range]netip.Addr
	records map[string][]netip.Addr
	queries []string
}

// StartWorld makes the world, and starts its DNS server.
func StartWorld() (*World, error) {
	for line := range strings.Lines(fmt.Sprintf(`netns add world
link set lo up
link add uplink type veth peer name node netns world
address add 192.0.2.1/24 dev uplink
address add %s/32 dev lo
address add 2001:db8::1/64 dev uplink nodad
link set uplink up
-n world link set lo up
-n world address add 192.0.2.2/24 dev node
-n world address add 2001:db8::2/64 dev node nodad
-n world link set node up
-n world address add %s/32 dev lo
route add default via 192.0.2.2
route add default via 2001:db8::2`, NodeAddress, Resolver)) {
		if _, err := run(append([]string{"ip"}, strings.Fields(line)...)...); err != nil {
			return nil, err
		}
	}
	w := &World{last: map[Range]netip.Addr{}, records: map[string][]netip.Addr{}}
	var err error
	if w.namespace, err = netns.GetFromName("world"); err != nil {
		return nil, err
	}
	if w.CA, err = newCA(); err != nil {
		return nil, err
	}
	return w, w.serveDNS()
}

// newAddress gives the world an address that nothing has used.
func (w *World) newAddress(r Range) (netip.Addr, error) {
	prefix := netip.MustParsePrefix(string(r))
	w.mu.Lock()
	if !w.last[r].IsValid() {
		w.last[r] = prefix.Addr()
	}
	addr := w.last[r].Next()
	w.last[r] = addr
	w.mu.Unlock()
	if !prefix.Contains(addr) {
		return addr, fmt.Errorf("the lab has used up %s", r)
	}
	argv := []string{"ip", "-n", "world", "address", "add", addr.String(), "dev", "lo"}
	if addr.Is6() {
		argv = append(argv, "nodad")
	}
	_, err := run(argv...)
	return addr, err
}

// Do runs f in the world's network namespace.
func (w *World) Do(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := netns.Get()
		if err != nil {
			result <- err
			return
		}
		defer home.Close()
		if err = netns.Set(w.namespace); err == nil {
			err = f()
		}
		if netns.Set(home) == nil {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// Listen listens on one of the world's addresses.
func (w *World) Listen(addr netip.Addr, port uint16) (l net.Listener, err error) {
	err = w.Do(func() (err error) {
		l, err = net.Listen("tcp", netip.AddrPortFrom(addr, port).String())
		return err
	})
	return l, err
}
