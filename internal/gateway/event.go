package gateway

import (
	"fmt"
	"strings"

	"github.com/agentbox/agentbox/policy"
)

// Kind says what an [Event] is about.
type Kind string

// The kinds of event.
const (
	KindDNS     Kind = "dns"     // a query
	KindConnect Kind = "connect" // a connection whose content is not read
	KindHTTP    Kind = "http"    // one request on a connection that is
	KindListen  Kind = "listen"  // a port that the guest asks to have opened
)

// Event is one decision of the gateway's. It never holds a header's value, a
// query string or a body.
type Event struct {
	Kind     Kind
	Request  policy.Request
	Decision policy.Decision
	// Err says why something that was allowed failed all the same.
	Err error
}

// String describes the event in one line of printable ASCII.
func (e Event) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s %s", e.Decision.Verdict, e.Kind)
	if e.Request.Host() != "" {
		fmt.Fprintf(&b, " %s", e.Request)
	}
	if e.Request.Name.IsValid() && e.Request.Addr.IsValid() {
		fmt.Fprintf(&b, " at %s", e.Request.Addr)
	}
	fmt.Fprintf(&b, ": %s", e.Decision)
	if e.Err != nil {
		fmt.Fprintf(&b, "; failed: %+q", e.Err.Error())
	}
	return b.String()
}

// ruling is a request and the decision on it.
type ruling struct {
	request policy.Request
	policy.Decision
}

func (g *Gateway) observe(kind Kind, r ruling, err error) {
	g.cfg.Observe(Event{Kind: kind, Request: r.request, Decision: r.Decision, Err: err})
}

// invalidName is the decision for text from the guest that should be a name.
func invalidName(text string) policy.Decision {
	return policy.Decision{Reason: fmt.Sprintf("%+.100q is not a valid host name", text)}
}
