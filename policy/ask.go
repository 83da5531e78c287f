package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	keyAskTimeout = "egress.ask-timeout"
	keyAskWhen    = "egress.ask-when"

	askAlways   = "always"
	askAttached = "attached"

	defaultAskTimeout = 2 * time.Minute

	// A person must be shown all of a request, so one with more than this is denied unasked.
	maxAskedMethod, maxAskedPath, maxAskedOperations = 32, 1 << 10, 32

	reasonAllowedOnce = "a person allowed it once"
)

// AskConfig is the [ask] table.
type AskConfig struct {
	// Notify is a program and its arguments, to be run when a request starts to wait.
	Notify []string
}

func (c *AskConfig) read(v value) error {
	if err := v.table(fields{"notify": array(&c.Notify, verbatim)}); err != nil || len(c.Notify) == 0 {
		return err
	}
	if !strings.HasPrefix(c.Notify[0], "/") || len(c.Notify) == 1 && strings.Contains(c.Notify[0], " -") {
		return v.errorf(`notify is a program's absolute path and then its arguments, as in ["/usr/bin/logger", "-t", "agentbox"]`)
	}
	return nil
}

// AllowsAsking reports whether the host lets an annotation set egress.mode=ask.
func (c *Config) AllowsAsking() bool { return c.limits.modes.allows(modeAsk) && !c.limits.onlyProfiles }

func parseAskWhen(text string) (string, error) { return parseChoice(text, askAttached, askAlways) }

// noteIdleAskSettings warns of annotations that only ask mode reads. A profile may have them for
// whichever sandbox chooses that mode.
func (p *Policy) noteIdleAskSettings(own *settings) {
	if p.set.mode != modeAsk && (own.askTimeout != 0 || own.askWhen != "") {
		p.skipped = append(p.skipped, fmt.Sprintf("%s and %s have no effect without %segress.mode=ask", keyAskTimeout, keyAskWhen, AnnotationPrefix))
	}
}

// Asks reports whether what no rule allows waits for a person now.
func (p *Policy) Asks() bool {
	return p.set.mode == modeAsk && (p.set.askWhen != askAttached || p.attached)
}

// Attached returns the policy as it is while someone is attached to answer. It is p if that makes no difference.
func (p *Policy) Attached() *Policy {
	if p.set.mode != modeAsk || p.Asks() {
		return p
	}
	attached := *p
	attached.attached = true
	return &attached
}

// AskTimeout returns how long a request may wait for a person.
func (p *Policy) AskTimeout() time.Duration { return cmp.Or(p.set.askTimeout, defaultAskTimeout) }

// Question is what a person is asked to allow.
type Question struct {
	// Request has a method and a path only if its host is not in question.
	Request Request
	// Operations are those in its body that no rule allows, if the request itself is not in question.
	Operations []Operation
}

// QuestionAbout returns what to ask about r, to which d refers with [Decision.Ask] set.
func QuestionAbout(r Request, d Decision, refused ...Operation) Question {
	if d.Reason == reasonUnlisted {
		r.Method, r.Path, refused = "", "", nil
	}
	r.AllowedOnce, r.Node, r.Operation = nil, nil, Operation{}
	return Question{r, refused}
}

// AllowOnce returns r, with the question's having been answered with yes.
func (q Question) AllowOnce(r Request) Request {
	answered := q.Request
	answered.AllowedOnce = r.AllowedOnce
	r.AllowedOnce = &answered
	for _, op := range q.Operations {
		one := q.Request
		one.Operation, one.AllowedOnce = op, r.AllowedOnce
		r.AllowedOnce = &one
	}
	return r
}

// String describes the question in printable ASCII. Questions with the same text are the same.
func (q Question) String() string {
	text := q.Request.String()
	if len(q.Operations) == 0 {
		return text
	}
	var all []string
	for _, op := range q.Operations {
		if op.Kind != OpPush {
			all = append(all, op.String())
			continue
		}
		all = append(all, fmt.Sprintf("%s %s..%s", escape(op.Name, ""), escape(op.Old, ""), escape(op.New, "")))
		if rest, ok := strings.CutPrefix(text, "POST "); ok {
			text = "push to " + strings.TrimSuffix(rest, "/git-receive-pack")
		}
	}
	return text + ": " + strings.Join(all, ", ")
}

// DecideQuestion judges a question, from any source. If [Decision.Ask] is set, the Fix allows it for good.
func (p *Policy) DecideQuestion(q Question) Decision {
	r := q.Request
	r.AllowedOnce, r.Operation = nil, Operation{}
	connection := Request{Name: r.Name, Addr: r.Addr, Port: r.Port}
	switch {
	case r.Protocol != TCP || r.Method == "" && (r.Path != "" || len(q.Operations) > 0):
		return Decision{Reason: reasonIncomplete}
	case len(q.Operations) > maxAskedOperations:
		return Decision{Reason: "it asks for too much to show"}
	case r.Method != "":
		r.AllowedOnce = &connection // The host may have been the subject of an earlier question.
	}
	d := p.DecideOperations(r, q.Operations)
	// The usual rule covers both web ports, and the limits may admit only one.
	if d.Ask && d.Reason == reasonUnlisted && !p.admits(d.Fix) {
		d.Fix.Rule = connection.String()
	}
	return d
}

func (p *Policy) admits(f Fix) bool {
	rules, err := publicList.parse(source{cfg: p.cfg}, f.Rule)
	return err == nil && p.checkRules(rules, nil) == nil
}

// Change returns the live change that adds the rule, if there is one.
func (f Fix) Change() (Change, bool) {
	action, ok := map[string]Action{keyAllow: ActionAllow, keyAllowPrivate: ActionAllowPrivate, keyPush: ActionAllowPush, keyTools: ActionAllowTools}[f.Key]
	return Change{Action: action, Rules: f.Rule}, ok
}

// askAboutHost takes the denial d of a request whose public destination is not listed. A person's answer counts
// as a rule for the host, to which all else still applies.
func (p *Policy) askAboutHost(r Request, d Decision) Decision {
	switch {
	case p.set.mode != modeAsk || p.mayBeGuardedAddress(r):
	case r.wasAllowed(func(once *Request) bool { return r.Protocol == DNS || once.Method == "" }):
		return allowedOnce(d)
	case r.Protocol == UDP: // There is no connection to hold.
	case r.Addr.IsValid() || r.Name.mayBePublic():
		d.Ask = p.Asks()
	}
	return d
}

// mayBeGuardedAddress reports whether r names no host, and may be a way round git.push or mcp.tools.
func (p *Policy) mayBeGuardedAddress(r Request) bool {
	usualPort := slices.Contains([]uint16{22, portHTTP, portHTTPS, 9418}, r.Port) ||
		slices.ContainsFunc(p.set.push, func(g *grant) bool { return g.port == r.Port })
	return !r.Name.IsValid() && (p.set.tools != nil || p.set.push != nil && usualPort)
}

// askAboutRequest takes the last word of the rules on r. It may ask about an HTTP request to a host that is allowed.
func (p *Policy) askAboutRequest(r Request, scope scope, d Decision) Decision {
	if p.set.mode != modeAsk || d.Permits() || d.Fix == (Fix{}) || r.Method == "" || d.Reason == reasonUnlisted || scope > scopePrivate {
		return d
	}
	if !p.decideAllowed(Request{Name: r.Name, Addr: r.Addr, Port: r.Port, AllowedOnce: r.AllowedOnce}, scope).Permits() {
		return d
	}
	// Whoever lets a request through without having seen its body has no objection to a query.
	isPlain := r.Operation.Kind == OpQuery || r.Operation.Kind == OpText
	if r.wasAllowed(func(once *Request) bool {
		return once.Method == r.Method && once.Path == r.Path && (once.Operation == r.Operation || isPlain)
	}) {
		d = allowedOnce(d)
		d.Private = scope == scopePrivate
		return d
	}
	d.Ask = p.Asks() && len(r.Method) <= maxAskedMethod && len(r.Path) <= maxAskedPath
	return d
}

func allowedOnce(denied Decision) Decision {
	return Decision{Verdict: Allow, Rule: denied.Fix.Rule, Reason: reasonAllowedOnce}
}

// wasAllowed reports whether a person has given an answer about the destination of r that covers it.
func (r Request) wasAllowed(covers func(once *Request) bool) bool {
	for once := r.AllowedOnce; once != nil; once = once.AllowedOnce {
		if once.pattern() == r.pattern() && (r.Protocol == DNS || once.Protocol == r.Protocol && once.Port == r.Port) && covers(once) {
			return true
		}
	}
	return false
}

// mayBePublic reports whether the public DNS could have a host of this name.
func (n Name) mayBePublic() bool {
	return strings.Contains(n.s, ".") && !n.isInternal() && !strings.HasSuffix(n.s, ".arpa")
}

// isOpenEnded reports whether the mode can let through what no rule allows.
func (p *Policy) isOpenEnded() bool { return p.set.mode == modeAudit || p.set.mode == modeAsk }
