package gateway

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/agentbox/agentbox/internal/network/gateway/names"
	"github.com/agentbox/agentbox/policy"
)

const dnsIdleTimeout = 10 * time.Second

// serveDNSDatagram answers one query over UDP, without blocking.
func (g *Gateway) serveDNSDatagram(from, to netip.AddrPort, payload []byte) {
	query := new(dns.Msg)
	if query.Unpack(payload) != nil || query.Response {
		return
	}
	if !g.queries.acquire() {
		g.observe(KindDNS, g.queries.exceeded(policy.Request{Protocol: policy.DNS}, "pending queries"), nil)
		return
	}
	g.tasks.Go(func() {
		defer g.queries.release()
		reply, size := g.answer(g.ctx, query), dns.MinMsgSize
		if edns := query.IsEdns0(); edns != nil {
			size = int(edns.UDPSize())
		}
		reply.Truncate(size)
		if packed, err := reply.Pack(); err == nil {
			g.stack.SendUDP(to, from, packed)
		}
	})
}

// serveDNSStream answers queries over TCP, one after another.
func (g *Gateway) serveDNSStream(ctx context.Context, guest net.Conn) {
	conn := &dns.Conn{Conn: guest}
	for {
		_ = guest.SetReadDeadline(time.Now().Add(dnsIdleTimeout))
		query, err := conn.ReadMsg()
		if err != nil {
			return
		}
		reply := g.answer(ctx, query)
		reply.Truncate(dns.MaxMsgSize)
		if conn.WriteMsg(reply) != nil {
			return
		}
	}
}

// answer returns the reply to a query. A name that is not allowed does not exist.
func (g *Gateway) answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if query.IsEdns0() != nil {
		reply.SetEdns0(names.UDPSize, false)
	}
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		reply.Rcode = dns.RcodeNotImplemented
		return reply
	}
	question := query.Question[0]

	name, err := policy.ParseName(question.Name)
	result := g.decide(policy.Request{Protocol: policy.DNS, Name: name})
	if err != nil {
		result = invalidName(result.request, question.Name)
	}
	// Only a rule against reverse lookups, or an answer to one that is allowed, comes before what is known.
	answerFromMemory := func() bool {
		reply.Answer = g.answerReverse(question)
		return reply.Answer != nil
	}
	if result.Verdict != policy.Allow && result.Rule == "" && answerFromMemory() {
		return reply
	}
	if result.Ask {
		g.answerUnlisted(reply, result, question.Qtype)
		return reply
	}
	if !result.Permits() {
		g.observe(KindDNS, result, nil)
		reply.Rcode = dns.RcodeNameError
		return reply
	}

	found, err := g.resolve(ctx, result, question.Qtype)
	g.observe(KindDNS, result, err)
	if (err != nil || len(found.Answer) == 0) && answerFromMemory() {
		return reply
	}
	if err != nil {
		reply.Rcode = dns.RcodeServerFailure
		return reply
	}
	reply.Rcode, reply.Answer = found.Rcode, found.Answer
	// The SOA record says how long a negative answer holds.
	reply.Ns = slices.DeleteFunc(found.Ns, func(rr dns.RR) bool { return rr.Header().Rrtype != dns.TypeSOA })
	return reply
}
