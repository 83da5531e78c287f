package agent

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

func raiseLoopback() error {
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}); err != nil {
		return fmt.Errorf("bring the loopback interface up: %w", err)
	}
	return nil
}

func (a *agent) SetNetwork(_ context.Context, r *api.Network) (*empty, error) {
	nic, err := netlink.LinkByName("eth0")
	if err != nil {
		return nil, err
	}
	// The gateway is all there is at the other end, so there is no neighbour to look for.
	if err := netlink.LinkSetARPOff(nic); err != nil {
		return nil, fmt.Errorf("turn ARP off: %w", err)
	}
	if err := netlink.LinkSetUp(nic); err != nil {
		return nil, fmt.Errorf("bring the interface up: %w", err)
	}
	families, err := setAddresses(nic, r.Addresses)
	if err != nil {
		return nil, err
	}
	for family, everywhere := range map[int]net.IP{netlink.FAMILY_V4: net.IPv4zero.To4(), netlink.FAMILY_V6: net.IPv6zero} {
		route := &netlink.Route{LinkIndex: nic.Attrs().Index, Dst: &net.IPNet{IP: everywhere, Mask: net.CIDRMask(0, 8*len(everywhere))}}
		if !families[family] {
			_ = netlink.RouteDel(route) // Usually there is none.
			continue
		}
		for _, text := range r.Routers {
			if router := net.ParseIP(text); router != nil && familyOf(router) == family {
				route.Gw, route.Flags = router, int(netlink.FLAG_ONLINK)
			}
		}
		if err := netlink.RouteReplace(route); err != nil {
			return nil, fmt.Errorf("set the default route: %w", err)
		}
	}
	return &empty{}, a.forwards.set(r.LoopbackForwards)
}

// setAddresses makes wanted the interface's addresses, and returns their families.
func setAddresses(nic netlink.Link, wanted []string) (map[int]bool, error) {
	current, err := netlink.AddrList(nic, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, addr := range current {
		if !slices.Contains(wanted, addr.IPNet.String()) {
			// Removing an address also removes the later ones in its subnet. They are added again below.
			_ = netlink.AddrDel(nic, &addr)
		}
	}
	families := map[int]bool{}
	for _, text := range wanted {
		addr, err := netlink.ParseAddr(text)
		if err != nil {
			return nil, err
		}
		addr.Flags = unix.IFA_F_NODAD
		if err := netlink.AddrReplace(nic, addr); err != nil {
			return nil, fmt.Errorf("add address %s: %w", text, err)
		}
		families[familyOf(addr.IP)] = true
	}
	return families, nil
}

func familyOf(ip net.IP) int {
	if ip.To4() != nil {
		return netlink.FAMILY_V4
	}
	return netlink.FAMILY_V6
}
