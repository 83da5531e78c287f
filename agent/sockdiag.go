package agent

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// socket is one of the guest's, as sock_diag(7) names it.
type socket struct {
	family, protocol uint8
	// id is a struct inet_diag_sockid.
	id [48]byte
}

// findSockets lists, for each protocol, those in a set of states. The netlink package's own functions
// cannot filter by state, and would fetch every connection.
func findSockets(states map[uint8]uint32) (found []socket, err error) {
	const idAt = 4 // In struct inet_diag_msg.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		for protocol, set := range states {
			s := socket{family: family, protocol: protocol}
			replies, err := s.request(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, set)
			if err != nil {
				return nil, err
			}
			for _, reply := range replies {
				copy(s.id[:], reply[idAt:])
				found = append(found, s)
			}
		}
	}
	return found, nil
}

// request sends a struct inet_diag_req_v2.
func (s socket) request(kind, flags int, states uint32) ([][]byte, error) {
	request := nl.NewNetlinkRequest(kind, flags)
	request.AddRawData(append(binary.NativeEndian.AppendUint32([]byte{s.family, s.protocol, 0, 0}, states), s.id[:]...))
	return request.Execute(unix.NETLINK_SOCK_DIAG, 0)
}

func (s socket) local() netip.AddrPort {
	const addressAt = 4
	addr := netip.AddrFrom16([16]byte(s.id[addressAt:])).Unmap()
	if s.family == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(s.id[addressAt:]))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(s.id[:]))
}

// destroy aborts the socket's connection, unless that has ended.
func (s socket) destroy() error {
	if _, err := s.request(nl.SOCK_DESTROY, unix.NLM_F_ACK, 0); !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE) {
		return err
	}
	return nil
}
