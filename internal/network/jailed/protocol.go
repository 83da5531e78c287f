package jailed

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/policy"
)

// The shim's calls, with their bodies.
const (
	opStart        = "start"         // settings, and the NIC
	opSetPolicy    = "set-policy"    // what policy.MarshalNetwork gives
	opSetNetwork   = "set-network"   // gateway.Network
	opSetListeners = "set-listeners" // []gateway.Listener
	opReplug       = "replug"        // the NIC
	opInUse        = "in-use"
	opDrain        = "drain"
)

// The gateway's calls, with their bodies. All but the first two have replies.
const (
	opEvent      = "event"    // event
	opWithdraw   = "withdraw" // none; it has the ID of a call of opAsk
	opSecret     = "secret"   // a secret's name
	opListen     = "listen"   // gateway.Listener
	opNodeAddrs  = "node-addrs"
	opLookUp     = "look-up" // question
	opProxyAddrs = "proxy-addrs"
	opDialProxy  = "dial-proxy" // netip.Addr
	opDialGuest  = "dial-guest" // netip.AddrPort
	opWake       = "wake"
	opAsk        = "ask" // asked
)

const (
	// maxFromGateway bounds a message from the gateway. An event with every text at maxText fits.
	maxFromGateway = 128 << 10
	// maxText is a little more than the audit log keeps of a text, so that the log shows where one was cut.
	maxText = 2100
)

func clip(text string) string { return text[:min(len(text), maxText)] }

// settings is all that a gateway is told at its start.
type settings struct {
	Policy      []byte
	HostNetwork bool
	Proxy       string
	Roots       []byte
	CA, CAKey   []byte
	// Placeholders are by the names of their secrets.
	Placeholders map[string]string
}

type question struct {
	Name string
	Type uint16
}

// event is a gateway.Event. Texts that may not be UTF-8 are bytes, which JSON leaves intact.
type event struct {
	Kind                          gateway.Kind
	Protocol                      policy.Protocol
	Name                          string
	Addr                          netip.Addr
	Port                          uint16
	Method, Path, Error           []byte
	Verdict                       policy.Verdict
	Rule, Reason, FixKey, FixRule string
	Inspect, Private, Closed      bool
	Ask                           bool
	Status                        uint16
	Secret                        string
	Operation                     policy.OperationKind
	Subject                       []byte // the operation's name
	Old, New                      string
}

func encodeEvent(e gateway.Event) event {
	r, d := e.Request, e.Decision
	encoded := event{
		Kind: e.Kind, Protocol: r.Protocol, Name: r.Name.String(), Addr: r.Addr.WithZone(""), Port: r.Port,
		Method: []byte(clip(r.Method)), Path: []byte(clip(r.Path)),
		Verdict: d.Verdict, Rule: clip(d.Rule), Reason: clip(d.Reason), FixKey: d.Fix.Key, FixRule: clip(d.Fix.Rule),
		Inspect: d.Inspect, Private: d.Private, Ask: d.Ask, Closed: e.Closed, Status: uint16(e.Status), Secret: e.Secret,
		Operation: r.Operation.Kind, Subject: []byte(clip(r.Operation.Name)), Old: r.Operation.Old, New: r.Operation.New,
	}
	if e.Err != nil {
		encoded.Error = []byte(clip(e.Err.Error()))
	}
	return encoded
}

// The values that an event may have. The kinds keep a gateway from writing any other kind of record in the log.
var (
	kinds      = []gateway.Kind{gateway.KindDNS, gateway.KindConnect, gateway.KindHTTP, gateway.KindSecret, gateway.KindListen, gateway.KindPush, gateway.KindGraphQL, gateway.KindMCP}
	operations = []policy.OperationKind{"", policy.OpPush, policy.OpQuery, policy.OpMutation, policy.OpText, policy.OpTool}
	protocols  = []policy.Protocol{policy.TCP, policy.UDP, policy.DNS}
	verdicts   = []policy.Verdict{policy.Deny, policy.Allow, policy.WouldDeny}
	fixKeys    = []string{"", "egress.allow", "egress.allow-private", "ingress", "git.push", "mcp.tools"}
)

// decode refuses what no gateway would send. secrets are those that the sandbox started with.
func (e event) decode(secrets map[string]string) (gateway.Event, error) {
	name, err := policy.ParseName(e.Name)
	_, isSecret := secrets[e.Secret]
	switch {
	case !slices.Contains(kinds, e.Kind):
		return gateway.Event{}, fmt.Errorf("an event has the kind %+.20q", e.Kind)
	case !slices.Contains(protocols, e.Protocol) || !slices.Contains(verdicts, e.Verdict) || !slices.Contains(fixKeys, e.FixKey):
		return gateway.Event{}, errors.New("an event has an unknown protocol, verdict or annotation")
	case !slices.Contains(operations, e.Operation):
		return gateway.Event{}, errors.New("an event has an unknown operation")
	case e.Name != "" && err != nil || e.Addr.Zone() != "":
		return gateway.Event{}, errors.New("an event has an invalid host")
	case e.Secret != "" && !isSecret:
		return gateway.Event{}, errors.New("an event names a secret that the sandbox never had")
	}
	decoded := gateway.Event{
		Kind: e.Kind, Closed: e.Closed, Status: int(e.Status), Secret: e.Secret,
		Request: policy.Request{Protocol: e.Protocol, Name: name, Addr: e.Addr, Port: e.Port, Method: clip(string(e.Method)), Path: clip(string(e.Path))},
		Decision: policy.Decision{
			Verdict: e.Verdict, Rule: clip(e.Rule), Reason: clip(e.Reason), Fix: policy.Fix{Key: e.FixKey, Rule: clip(e.FixRule)},
			Inspect: e.Inspect, Private: e.Private, Ask: e.Ask,
		},
	}
	decoded.Request.Operation = policy.Operation{Kind: e.Operation, Name: clip(string(e.Subject)), Old: clip(e.Old), New: clip(e.New)}
	if len(e.Error) > 0 {
		decoded.Err = errors.New(clip(string(e.Error)))
	}
	return decoded, nil
}
