package report

import (
	"net/netip"
	"regexp"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/policy"
)

// Approvals follows a sandbox's live changes through its log, to tell which denials they have lifted.
type Approvals struct {
	presets map[string]policy.Preset
	// live allows what the changes have allowed, and nothing else that could have been denied.
	live *policy.Policy
	// listed has what they have added to git.push and mcp.tools, which would narrow the rules of live.
	listed *policy.Policy
	// last is the time of the last change that allowed something.
	last time.Time
}

// NewApprovals takes the host's presets, since a change may name one.
func NewApprovals(presets []policy.Preset) (*Approvals, error) {
	a := &Approvals{presets: map[string]policy.Preset{}}
	for _, preset := range presets {
		a.presets["@"+preset.Name] = preset
	}
	cfg, err := policy.ParseConfig("the default configuration", nil)
	if err != nil {
		return nil, err
	}
	// Only a policy that starts with an HTTP rule accepts more of them.
	a.live, err = policy.New(cfg, policy.Sandbox{Annotations: map[string]string{policy.AnnotationPrefix + KeyAllow: "GET agentbox.invalid/"}})
	a.listed = a.live
	return a, err
}

var presetName = regexp.MustCompile(`@[^\s,;]+`)

// Note takes the next record of the log.
func (a *Approvals) Note(r audit.Record) {
	action := policy.Action(r.Action)
	if r.Kind == audit.KindPolicy && (action == policy.ActionAllowPush || action == policy.ActionAllowTools) {
		if next, err := a.listed.Apply(policy.Change{Action: action, Rules: r.Rule}); err == nil {
			a.listed, a.last = next, r.Time
		}
	}
	allows := action == policy.ActionAllow || action == policy.ActionAllowPrivate
	if r.Kind != audit.KindPolicy || !allows && action != policy.ActionRevoke {
		return
	}
	if allows {
		a.last = r.Time
	}
	a.apply(action, presetName.ReplaceAllStringFunc(r.Rule, func(name string) string {
		preset := a.presets[strings.ToLower(name)]
		rules := strings.Join(preset.Rules, ",")
		if preset.Private && allows {
			a.apply(policy.ActionAllowPrivate, rules)
		}
		return rules
	}))
}

// apply skips a change that does not apply here, such as one that revokes a rule from an annotation.
func (a *Approvals) apply(action policy.Action, rules string) {
	if next, err := a.live.Apply(policy.Change{Action: action, Rules: rules}); err == nil {
		a.live = next
	}
}

// Covers reports whether what a record denied has been allowed since, and still is.
func (a *Approvals) Covers(r audit.Record) bool {
	if r.Fix == "" || r.Inbound || r.Time.After(a.last) {
		return false
	}
	request := policy.Request{Port: r.Port, Method: r.Method, Path: r.Path}
	request.Addr, _ = netip.ParseAddr(r.Address) // A denial may come before any address is known.
	if addr, err := netip.ParseAddr(r.Host); err == nil {
		request.Addr = addr
	} else {
		request.Name, _ = policy.ParseName(r.Host) // No rule allows a request without a destination.
	}
	switch {
	case r.Kind == audit.KindDNS:
		request.Protocol = policy.DNS
	case r.UDP:
		request.Protocol = policy.UDP
	}
	switch {
	case r.Kind == audit.KindPush:
		request.Operation = policy.Operation{Kind: policy.OpPush, Name: r.Ref, Old: r.Old, New: r.New}
		return a.listed.Lists(request)
	case r.Kind == audit.KindMCP:
		request.Operation = policy.Operation{Kind: policy.OpTool, Name: r.Tool}
		return a.listed.Lists(request)
	case r.Mutation != "":
		request.Operation = policy.Operation{Kind: policy.OpMutation, Name: r.Mutation}
	case r.Kind == audit.KindGraphQL:
		request.Operation = policy.Operation{Kind: policy.OpQuery}
	}
	d := a.live.Decide(request)
	return d.Permits() && (d.Private || !strings.HasPrefix(r.Fix, policy.AnnotationPrefix+KeyAllowPrivate+"="))
}

// MarkApproved marks the denials that a live change has lifted.
func (rep *Report) MarkApproved(presets []policy.Preset) error {
	approvals, err := NewApprovals(presets)
	if err != nil {
		return err
	}
	for _, r := range rep.records {
		approvals.Note(r)
	}
	for i, line := range rep.Denials {
		rep.Denials[i].Approved = approvals.Covers(*line.last)
	}
	return nil
}
