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
	KindConnect Kind = "connect" // a TCP connection, or an exchange over UDP
	KindHTTP    Kind = "http"    // one request, reported when its response starts
	KindSecret  Kind = "secret"  // a secret put into a request, reported before that is sent
	KindListen  Kind = "listen"  // a port that the guest asks to have opened

	// These are each one operation in a request's body, reported before that is sent.
	KindPush    Kind = "push"    // the update of a ref
	KindGraphQL Kind = "graphql" // a query or a mutation
	KindMCP     Kind = "mcp"     // the call of a tool
)

// Event is one decision of the gateway's. It never holds a secret, a query
// string, the value of any header but Host, or more of a body than Request.Operation.
//
// Request.Path and the operation's name are the guest's own text, at most 1 KiB, and Err may quote a
// server's: escape them before they are shown. All else is printable ASCII.
type Event struct {
	Kind Kind
	// Request has no host if the guest named none that is valid.
	Request  policy.Request
	Decision policy.Decision
	// Closed says that the request had been allowed, and was ended by a change
	// of policy.
	Closed bool
	// Status is that of the server's response, for KindHTTP.
	Status int
	// Secret is the secret's name, for KindSecret.
	Secret string
	// Err says why something that was allowed failed all the same.
	Err error
}

// String describes the event in one line of printable ASCII.
func (e Event) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s %s", e.Decision.Verdict, e.Kind)
	if e.Secret != "" {
		fmt.Fprintf(&b, " %s in", e.Secret)
	}
	if e.Request.Host() != "" {
		fmt.Fprintf(&b, " %s", e.Request)
	}
	if e.Request.Name.IsValid() && e.Request.Addr.IsValid() {
		fmt.Fprintf(&b, " at %s", e.Request.Addr)
	}
	if e.Closed {
		b.WriteString(", closed")
	}
	fmt.Fprintf(&b, ": %s", e.Decision)
	if e.Status != 0 {
		fmt.Fprintf(&b, "; status %d", e.Status)
	}
	if e.Err != nil {
		fmt.Fprintf(&b, "; failed: %+.500q", e.Err.Error())
	}
	return b.String()
}

// ruling is a request and the decision on it.
type ruling struct {
	request policy.Request
	policy.Decision
}

func (r ruling) event(kind Kind) Event {
	const maxMethod, maxPath = 32, 1 << 10
	request := r.request
	request.Method = strings.Clone(request.Method[:min(len(request.Method), maxMethod)])
	request.Path = strings.Clone(request.Path[:min(len(request.Path), maxPath)])
	return Event{Kind: kind, Request: request, Decision: r.Decision}
}

func (g *Gateway) observe(kind Kind, r ruling, err error) {
	e := r.event(kind)
	e.Err = err
	if r.Permits() && kind != KindListen {
		g.used.Store(true)
	}
	g.cfg.Observe(e)
}

// refusal is a denial that comes from the gateway and not from a rule.
func refusal(r policy.Request, format string, args ...any) ruling {
	return ruling{r, policy.Decision{Reason: fmt.Sprintf(format, args...)}}
}

// invalidName refuses text from the guest that should have been a name.
func invalidName(r policy.Request, text string) ruling {
	return refusal(r, "%+.100q is not a valid host name", text)
}
