// Command forge sends an IPv4 address hand-made frames, past the guest's own network stack: each kind of
// packet from each source, whole, wrapped in other protocols, in fragments, and damaged.
//
//	forge ADDRESS:PORT SOURCE...
package main

import (
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

type route struct{ from, to tcpip.Address }

func address(a netip.Addr) tcpip.Address { return tcpip.AddrFrom4(a.As4()) }

func (r route) packet(protocol, flags uint8, offset uint16, payload []byte) []byte {
	ip := make(header.IPv4, header.IPv4MinimumSize)
	ip.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(ip) + len(payload)), ID: 7, Flags: flags, FragmentOffset: offset, TTL: 64, Protocol: protocol, SrcAddr: r.from, DstAddr: r.to,
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	return append(ip, payload...)
}

func (r route) packets(port uint16) (all [][]byte) {
	tcp, udp := make(header.TCP, header.TCPMinimumSize), make(header.UDP, header.UDPMinimumSize)
	for _, flags := range []header.TCPFlags{header.TCPFlagAck, header.TCPFlagSyn | header.TCPFlagFin, header.TCPFlagSyn} {
		tcp.Encode(&header.TCPFields{SrcPort: 40000 + uint16(flags), DstPort: port, DataOffset: header.TCPMinimumSize, Flags: flags, WindowSize: 1000})
		tcp.SetChecksum(^tcp.CalculateChecksum(header.PseudoHeaderChecksum(header.TCPProtocolNumber, r.from, r.to, uint16(len(tcp)))))
		all = append(all, r.packet(unix.IPPROTO_TCP, 0, 0, tcp))
	}
	syn := all[len(all)-1]
	udp.Encode(&header.UDPFields{SrcPort: 40000, DstPort: port, Length: header.UDPMinimumSize})
	ping := header.ICMPv4{byte(header.ICMPv4Echo), 7: 0}
	ping.SetChecksum(^checksum.Checksum(ping, 0))
	return append(all,
		r.packet(unix.IPPROTO_UDP, 0, 0, udp), r.packet(unix.IPPROTO_ICMP, 0, 0, ping), r.packet(unix.IPPROTO_SCTP, 0, 0, tcp),
		r.packet(unix.IPPROTO_IPIP, 0, 0, syn), r.packet(unix.IPPROTO_GRE, 0, 0, append([]byte{0, 0, 8, 0}, syn...)),
		r.packet(unix.IPPROTO_TCP, header.IPv4FlagMoreFragments, 0, tcp[:8]), r.packet(unix.IPPROTO_TCP, 0, 8, tcp[8:]))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	target, random := netip.MustParseAddrPort(os.Args[1]), rand.New(rand.NewPCG(1, 1))
	nic, err := net.InterfaceByName("eth0")
	check(err)
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
	check(err)
	send := func(parts ...[]byte) {
		frame := slices.Concat([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, []byte(nic.HardwareAddr), slices.Concat(parts...))
		check(unix.Sendto(socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: nic.Index}))
	}
	ipv4 := []byte{8, 0}
	for _, source := range os.Args[2:] {
		r := route{address(netip.MustParseAddr(source)), address(target.Addr())}
		// "The source is at this card."
		send([]byte{8, 6, 0, 1, 8, 0, 6, 4, 0, 2}, nic.HardwareAddr, r.from.AsSlice(), nic.HardwareAddr, r.from.AsSlice())
		for _, packet := range r.packets(target.Port()) {
			send(ipv4, packet)
			send([]byte{0x81, 0, 0, 1}, ipv4, packet) // In a VLAN.
			send([]byte{0x86, 0xdd}, packet)          // As IPv6.
			for range 20 {
				// The addresses stay, so that it is aimed at nothing else.
				damaged := slices.Clone(packet[:header.IPv4MinimumSize+random.IntN(len(packet)-header.IPv4MinimumSize+1)])
				damaged[random.IntN(12)] = byte(random.Uint32())
				send(ipv4, damaged)
			}
		}
	}
}
