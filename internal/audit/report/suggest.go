package report

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/policy"
)

// The annotations that a suggestion fills, without their prefix.
const (
	KeyAllow        = "egress.allow"
	KeyAllowPrivate = "egress.allow-private"
	KeySetupAllow   = "setup.allow"
	KeyPush         = "git.push"
	KeyTools        = "mcp.tools"
)

// Suggestion is the narrowest set of rules that covers a run.
type Suggestion struct {
	// Annotations has the rules for each annotation that needs any.
	Annotations map[string][]string `json:"annotations"`
	// Denied lists the rules that were left out because the run was denied them.
	Denied []string `json:"denied"`
	// Incomplete says that a flood kept some destinations out of the log.
	Incomplete bool `json:"incomplete"`
}

// Suggest covers the traffic that was let through and, if withDenied is set, what was denied for
// want of a rule. A destination that was needed only before the seal goes in setup.allow.
func Suggest(records []audit.Record, withDenied bool) Suggestion {
	s := Suggestion{Annotations: map[string][]string{}, Denied: []string{}}
	needed, denied := map[string]map[string]bool{KeyAllow: {}, KeyAllowPrivate: {}, KeySetupAllow: {}, KeyPush: {}, KeyTools: {}}, map[string]bool{}
	var phase audit.Phase
	for _, r := range records {
		key, rule := need(r)
		switch {
		case r.Folded:
			s.Incomplete = s.Incomplete || reached(r) || withDenied && r.Denied()
		case r.Kind == audit.KindStart:
			phase = r.Phase
		case r.Action == audit.ActionSeal:
			phase = audit.Sealed
		case needed[key] == nil || rule == "":
		case r.Verdict == audit.Deny && !withDenied:
			denied[rule] = true
		case key == KeyAllow && phase == audit.Setup:
			needed[KeySetupAllow][rule] = true
		default:
			needed[key][rule] = true
		}
	}
	for key, rules := range needed {
		merged := merge(rules)
		if key == KeyPush || key == KeyTools {
			merged = slices.Sorted(maps.Keys(rules))
		}
		for _, rule := range merged {
			if key != KeySetupAllow || !covers(needed[KeyAllow], rule) {
				s.Annotations[key] = append(s.Annotations[key], rule)
			}
		}
		maps.DeleteFunc(denied, func(rule string, _ bool) bool { return rules[rule] || rules[rule+":80"] || rules[rule+":443"] })
	}
	s.Denied = append(s.Denied, merge(denied)...)
	return s
}

var addressRange = regexp.MustCompile(`^([0-9.]+|\[?[0-9a-f]*:[0-9a-f.:]*\]?)/\d+`)

var toolName = regexp.MustCompile(`^[A-Za-z_][\w./-]*$`)

// isHTTP reports whether a rule, in its canonical spelling, has methods or a path.
func isHTTP(rule string) bool {
	return strings.ContainsAny(addressRange.ReplaceAllString(strings.TrimPrefix(rule, "udp://"), ""), " /")
}

// need returns the annotation and the rule that a record calls for, if any.
func need(r audit.Record) (key, rule string) {
	if r.Verdict == audit.Deny && !r.Closed {
		key, rule, _ = strings.Cut(strings.TrimPrefix(r.Fix, policy.AnnotationPrefix), "=")
		return key, rule
	}
	switch {
	case r.Kind == audit.KindPush && r.Verdict == audit.Allow:
		return KeyPush, r.Rule // The next run's branch will have another name.
	case r.Kind == audit.KindMCP && r.Verdict == audit.Allow:
		if server := r.Rule[:strings.LastIndexByte(r.Rule, ':')+1]; server != "" && toolName.MatchString(r.Tool) {
			return KeyTools, server + r.Tool
		}
		return KeyTools, r.Rule
	case r.Kind == audit.KindGraphQL && r.Verdict == audit.Allow:
	case !reached(r) || r.Host == "":
		return "", ""
	}
	key, rule = KeyAllow, r.Destination()
	if r.Private {
		key = KeyAllowPrivate
	}
	if r.Verdict == audit.Allow && isHTTP(r.Rule) {
		rule = r.Rule // The whole host would be more than the run had.
	}
	return key, rule
}

func covers(rules map[string]bool, rule string) bool {
	return rules[rule] || rules[rule+":80"] && rules[rule+":443"] ||
		rules[strings.TrimSuffix(rule, ":80")] || rules[strings.TrimSuffix(rule, ":443")]
}

// merge sorts rules, and writes a host that needs both web ports as the host alone.
func merge(rules map[string]bool) []string {
	merged := map[string]bool{}
	for rule := range rules {
		if host := strings.TrimSuffix(strings.TrimSuffix(rule, ":80"), ":443"); !strings.HasPrefix(rule, "udp://") && covers(rules, host) {
			rule = host
		}
		merged[rule] = true
	}
	return slices.Sorted(maps.Keys(merged))
}
