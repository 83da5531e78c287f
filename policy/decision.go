package policy

// Verdict says whether a request may go ahead. The zero value denies.
type Verdict uint8

// The verdicts.
const (
	Deny Verdict = iota
	Allow
	WouldDeny // let through only because the sandbox is in audit mode
)

// String returns "allow", "deny" or "would-deny".
func (v Verdict) String() string {
	switch v {
	case Allow:
		return "allow"
	case WouldDeny:
		return "would-deny"
	default:
		return "deny"
	}
}

// Decision is a verdict and the grounds for it. The zero value denies.
type Decision struct {
	Verdict Verdict
	// Rule is the rule that allowed or denied the request, in its canonical
	// spelling. It is empty if the request was denied for want of one.
	Rule string
	// Reason explains the verdict to a person.
	Reason string
	// Fix would allow a denied request. It is zero if no annotation could.
	Fix Fix
	// Inspect says that a connection is permitted only as HTTP, with each of
	// its requests put to [Policy.Decide]. With a denial, it says that the same
	// would go for the connection if it were allowed.
	Inspect bool
	// Private says that the rule may land on private addresses, and that none
	// for public ones allowed the request.
	Private bool
	// Ask says that a denied request may wait for a person, who can allow it.
	Ask bool
	// Final says that a denial stands even if a shorter spelling of the name, without a search domain, is allowed.
	Final bool
}

// Permits reports whether the request may go ahead.
func (d Decision) Permits() bool { return d.Verdict != Deny }

// String explains the decision in a line.
func (d Decision) String() string {
	s := d.Reason
	if d.Rule != "" {
		s += " (" + d.Rule + ")"
	}
	if d.Fix != (Fix{}) {
		s += "; to allow it, add " + d.Fix.String()
	}
	return s
}

// Fix is a rule to add to an annotation.
type Fix struct {
	Key  string // without [AnnotationPrefix]
	Rule string
}

// String returns the annotation as KEY=VALUE, or "" for the zero value.
func (f Fix) String() string {
	if f == (Fix{}) {
		return ""
	}
	return AnnotationPrefix + f.Key + "=" + f.Rule
}
