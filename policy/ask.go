package policy

import (
	"cmp"
	"fmt"
	"strings"
	"time"
)

const (
	keyAskTimeout = "egress.ask-timeout"
	keyAskWhen    = "egress.ask-when"

	askAlways   = "always"
	askAttached = "attached"

	defaultAskTimeout = 2 * time.Minute

	// A person must be shown all of a request, so one with a longer method or path is denied unasked.
	maxAskedMethod, maxAskedPath = 32, 1 << 10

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
	// Request has a method and a path only if its host is allowed for others.
	Request Request
}

// QuestionAbout returns what to ask about r, to which d refers with [Decision.Ask] set.
func QuestionAbout(r Request, d Decision) Question {
	if d.Reason == reasonUnlisted {
		r.Method, r.Path = "", ""
	}
	r.AllowedOnce, r.Node = nil, nil
	return Question{Request: r}
}

// String describes the question in printable ASCII. Questions with the same text are the same.
func (q Question) String() string { return q.Request.String() }

// DecideQuestion judges a question, from any source. If [Decision.Ask] is set, the Fix allows it for good.
func (p *Policy) DecideQuestion(q Question) Decision {
	r := q.Request
	r.AllowedOnce = nil
	if r.Protocol != TCP || r.Method == "" && r.Path != "" {
		return Decision{Reason: reasonIncomplete}
	}
	d := p.Decide(r)
	// The usual rule covers both web ports, and the limits may admit only one.
	if d.Ask && d.Reason == reasonUnlisted && !p.admits(d.Fix) {
		d.Fix.Rule = Request{Name: r.Name, Addr: r.Addr, Port: r.Port}.String()
	}
	return d
}

func (p *Policy) admits(f Fix) bool {
	rules, err := publicList.parse(source{cfg: p.cfg}, f.Rule)
	return err == nil && p.checkRules(rules, nil) == nil
}

// Change returns the live change that adds the rule, if there is one.
func (f Fix) Change() (Change, bool) {
	action, ok := map[string]Action{keyAllow: ActionAllow, keyAllowPrivate: ActionAllowPrivate}[f.Key]
	return Change{Action: action, Rules: f.Rule}, ok
}

// askOrAllow takes the denial d of a request that lacks only a rule for a public destination.
func (p *Policy) askOrAllow(r Request, d Decision) Decision {
	switch {
	case p.set.mode != modeAsk:
	case r.isAllowedOnce(d):
		return Decision{Verdict: Allow, Rule: d.Fix.Rule, Reason: reasonAllowedOnce, Inspect: d.Inspect}
	case r.Protocol == UDP: // There is no connection to hold.
	case !r.Addr.IsValid() && !r.Name.mayBePublic():
	case d.Reason != reasonUnlisted && (len(r.Method) > maxAskedMethod || len(r.Path) > maxAskedPath):
	default:
		d.Ask = p.Asks()
	}
	return d
}

// isAllowedOnce reports whether the person's answer covers r, which is otherwise denied by d.
func (r Request) isAllowedOnce(d Decision) bool {
	once := r.AllowedOnce
	switch {
	case once == nil || once.pattern() != r.pattern():
		return false
	case r.Protocol == DNS:
		return true
	case once.Protocol != r.Protocol || once.Port != r.Port:
		return false
	case once.Method == "":
		return d.Reason == reasonUnlisted
	}
	return once.Method == r.Method && once.Path == r.Path
}

// mayBePublic reports whether the public DNS could have a host of this name.
func (n Name) mayBePublic() bool {
	return strings.Contains(n.s, ".") && !n.isInternal() && !strings.HasSuffix(n.s, ".arpa")
}

// isOpenEnded reports whether the mode can let through what no rule allows.
func (p *Policy) isOpenEnded() bool { return p.set.mode == modeAudit || p.set.mode == modeAsk }
