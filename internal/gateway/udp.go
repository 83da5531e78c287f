package gateway

import (
	"net/netip"

	"github.com/agentbox/agentbox/internal/gateway/names"
	"github.com/agentbox/agentbox/policy"
)

// handleUDP takes a datagram from the guest, and reports whether it had anywhere
// to go. It must not block.
func (g *Gateway) handleUDP(from, to netip.AddrPort, payload []byte) bool {
	switch {
	case g.ingress.reply(from, to, payload):
		return true
	case to.Port() == names.Port:
		g.serveDNSDatagram(from, to, payload)
		return true
	}
	request := g.newRequest(policy.UDP, to)
	if known, _ := g.answers.Names(request.Addr); len(known) > 0 {
		request.Name = known[0]
	}
	g.observe(KindConnect, g.decide(request), nil)
	return false
}
