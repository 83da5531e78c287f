package agent

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/agentbox/agentbox/agent/api"
)

// watchListeners sends the host the list of listening sockets whenever it changes.
func watchListeners(events *events) error {
	bell, err := newSocketBell()
	if err != nil {
		return err
	}
	go func() {
		// The bell rings just before some changes take effect, so a ring is followed by a second look.
		// The pause also bounds the work that a busy guest can cause.
		const settle = 50 * time.Millisecond
		last := &api.Listeners{}
		look := func() {
			now, err := listListeners()
			warn("list listening sockets", err)
			if err == nil && !proto.Equal(now, last) {
				last = now
				events.add(&api.Event{Event: &api.Event_Listeners{Listeners: now}})
			}
		}
		for range bell {
			look()
			time.Sleep(settle)
			if len(bell) == 0 {
				look()
			}
		}
	}()
	return nil
}

func listListeners() (*api.Listeners, error) {
	list := &api.Listeners{}
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		// An unconnected UDP socket is in the state that TCP calls closed.
		for protocol, state := range map[uint8]uint{unix.IPPROTO_TCP: netlink.TCP_LISTEN, unix.IPPROTO_UDP: netlink.TCP_CLOSE} {
			addresses, err := socketsInState(family, protocol, state)
			if err != nil {
				return nil, err
			}
			for _, address := range addresses {
				list.Sockets = append(list.Sockets, &api.Listener{Udp: protocol == unix.IPPROTO_UDP, Address: address.String()})
			}
		}
	}
	key := func(l *api.Listener) string { return fmt.Sprint(l.Address, l.Udp) }
	slices.SortFunc(list.Sockets, func(a, b *api.Listener) int { return strings.Compare(key(a), key(b)) })
	list.Sockets = slices.CompactFunc(list.Sockets, func(a, b *api.Listener) bool { return key(a) == key(b) })
	return list, nil
}

// socketsInState asks sock_diag(7) for local addresses. The netlink package's own functions cannot
// filter by state, and would fetch every connection.
func socketsInState(family, protocol uint8, state uint) ([]netip.AddrPort, error) {
	const requestSize, replyPort, replyAddress = 56, 4, 8 // From struct inet_diag_req_v2 and inet_diag_msg.
	body := make([]byte, requestSize)
	body[0], body[1] = family, protocol
	binary.NativeEndian.PutUint32(body[4:], 1<<state)
	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
	request.AddRawData(body)
	replies, err := request.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil {
		return nil, err
	}
	addresses := make([]netip.AddrPort, len(replies))
	for i, reply := range replies {
		addr := netip.AddrFrom16([16]byte(reply[replyAddress:])).Unmap()
		if family == unix.AF_INET {
			addr = netip.AddrFrom4([4]byte(reply[replyAddress:]))
		}
		addresses[i] = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(reply[replyPort:]))
	}
	return addresses, nil
}
