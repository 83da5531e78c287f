package lab

import (
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
)

// SetName makes a name resolve to the addresses, with a TTL of one second.
func (w *World) SetName(name string, addresses ...netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records[name] = addresses
}

// Queries returns the names that the DNS server has been asked about and that contain part.
func (w *World) Queries(part string) []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.queries), func(name string) bool { return !strings.Contains(name, part) })
}

func (w *World) serveDNS() error {
	stream, err := w.Listen(Resolver, 53)
	if err != nil {
		return err
	}
	var packets net.PacketConn
	if err := w.Do(func() (err error) { packets, err = net.ListenPacket("udp", Resolver.String()+":53"); return err }); err != nil {
		return err
	}
	for _, server := range []*dns.Server{{Listener: stream}, {PacketConn: packets}} {
		server.Handler = dns.HandlerFunc(w.answer)
		go server.ActivateAndServe() //nolint:errcheck // It serves for as long as the lab lasts.
	}
	return nil
}

func (w *World) answer(client dns.ResponseWriter, query *dns.Msg) {
	question := query.Question[0]
	name := strings.TrimSuffix(strings.ToLower(question.Name), ".")
	w.mu.Lock()
	w.queries = append(w.queries, name)
	addresses, known := w.records[name]
	w.mu.Unlock()

	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if !known {
		reply.Rcode = dns.RcodeNameError
	}
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: 1}
	for _, addr := range addresses {
		if question.Qtype == dns.TypeA && addr.Is4() {
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
		} else if question.Qtype == dns.TypeAAAA && addr.Is6() {
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
		}
	}
	_ = client.WriteMsg(reply)
}
