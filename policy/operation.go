package policy

import (
	"errors"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// OperationKind says what an [Operation] is.
type OperationKind string

// The kinds of operation.
const (
	OpPush     OperationKind = "push"     // an update of one ref
	OpQuery    OperationKind = "query"    // a GraphQL query
	OpMutation OperationKind = "mutation" // one field of a GraphQL mutation
	OpText     OperationKind = "text"     // fields for GitLab's API that hold no quick action
	OpTool     OperationKind = "tool"     // a call of an MCP tool

	// opUnread stands for whatever a body might hold. No allow rule names it, and every deny rule does.
	opUnread OperationKind = "unread"
)

// Operation is one thing that the body of a request asks for.
type Operation struct {
	Kind OperationKind `json:"kind"`
	// Name is the full name of the ref, or the name of the mutation or the tool.
	Name string `json:"name,omitempty"`
	// Old and New are the ids of the objects that a push moves a ref from and to. All zeros stands for none.
	Old string `json:"old,omitempty"`
	New string `json:"new,omitempty"`
}

// String returns the kind and the name, in printable ASCII.
func (o Operation) String() string {
	return strings.TrimSpace(escape(string(o.Kind), "") + " " + escape(o.Name, ""))
}

// Body is a format of request body that a rule reads.
type Body string

// The formats.
const (
	BodyPush    Body = "push"    // git's receive-pack
	BodyGraphQL Body = "graphql" // GraphQL in JSON
	BodyGitLab  Body = "gitlab"  // the fields of a request to GitLab's REST API
	BodyMCP     Body = "mcp"     // JSON-RPC to an MCP server
)

// bodyOf gives the format in which each kind of operation that an HTTP rule can name is found.
var bodyOf = map[OperationKind]Body{OpPush: BodyPush, OpQuery: BodyGraphQL, OpMutation: BodyGraphQL, OpText: BodyGitLab}

// Bodies returns the formats as which the body of r must be read. [Policy.Decide] permits r in the hope that its
// operations are allowed, so the caller must put them to [Policy.DecideOperations] before it forwards anything.
func (p *Policy) Bodies(r Request) (formats []Body) {
	r.Addr = canonical(r.Addr)
	if p.set.push != nil && isPush(r) {
		formats = append(formats, BodyPush)
	}
	if p.toolsFor(r) != nil {
		formats = append(formats, BodyMCP)
	}
	var named []Body
	for _, format := range []Body{BodyPush, BodyGraphQL, BodyGitLab} {
		set, found := p.bodies[format]
		if found && set.denying(r) != nil || format == BodyGraphQL && p.narrowsPlainRules(r) && isGraphQL(r) {
			named = append(named, format)
		}
	}
	if r.Operation = (Operation{Kind: opUnread}); named != nil && p.Decide(r).Verdict != Allow {
		formats = append(formats, named...)
	}
	slices.Sort(formats)
	return slices.Compact(formats)
}

// ForbidsUpgrade reports whether a WebSocket or the like to the host of r could carry what a rule must read.
func (p *Policy) ForbidsUpgrade(r Request) bool {
	r = Request{Name: r.Name, Addr: canonical(r.Addr), Port: r.Port, Node: r.Node}
	if p.narrowsPlainRules(r) || p.toolsFor(r) != nil {
		return true
	}
	set, found := p.bodies[BodyGraphQL]
	return found && set.someHTTP(r) != nil && p.Decide(r).Inspect
}

// DecideOperations judges a request by all that its body asks for. See [Combine] for the result.
func (p *Policy) DecideOperations(r Request, ops []Operation) Decision {
	if len(ops) == 0 {
		return p.Decide(r)
	}
	all := make([]Decision, len(ops))
	for i, op := range ops {
		r.Operation = op
		all[i] = p.Decide(r)
	}
	return Combine(all)
}

// Lists reports whether git.push or mcp.tools lists the operation of r, whatever the egress rules say.
func (p *Policy) Lists(r Request) bool {
	return r.Operation.Kind == OpPush && p.decidePush(r).Permits() || r.Operation.Kind == OpTool && p.decideTool(r).Permits()
}

// Combine returns the decision on a request from those on its operations, of which there must be one at least. If any
// is denied, so is the request. Its Fix then allows all of them, or is zero if no one annotation could.
func Combine(all []Decision) Decision {
	denied := slices.DeleteFunc(slices.Clone(all), Decision.Permits)
	if len(denied) == 0 {
		return all[max(0, slices.IndexFunc(all, func(d Decision) bool { return d.Verdict == WouldDeny }))]
	}
	if i := slices.IndexFunc(denied, func(d Decision) bool { return d.Fix == Fix{} }); i >= 0 {
		return denied[i]
	}
	combined, rules := denied[0], make([]string, len(denied))
	for i, d := range denied {
		if rules[i] = d.Fix.Rule; d.Fix.Key != combined.Fix.Key {
			return Decision{Reason: combined.Reason}
		}
	}
	slices.Sort(rules)
	combined.Fix.Rule = strings.Join(slices.Compact(rules), ",")
	return combined
}

// operationPattern is what follows the "#" of an HTTP rule. The zero value matches any body.
type operationPattern struct {
	Kind OperationKind
	Name string // of a mutation, with wildcards
}

var mutationSyntax = lazyregexp.New(`^[A-Za-z0-9_*]{1,128}$`)

// cutOperation splits a rule's path from its operation. It leaves any other fragment in the path.
func cutOperation(path string) (string, operationPattern, error) {
	rest, fragment, _ := strings.Cut(path, "#")
	kind, name, hasName := strings.Cut(fragment, "=")
	o := operationPattern{OperationKind(strings.ToLower(kind)), name}
	switch {
	case bodyOf[o.Kind] == "":
		return path, operationPattern{}, nil
	case o.Kind == OpMutation && !mutationSyntax.MatchString(name):
		return "", o, errors.New(`name one mutation, as in "#mutation=addComment" or "#mutation=add*"`)
	case o.Kind != OpMutation && hasName:
		return "", o, errors.New(`only "#mutation" takes a name`)
	case len(rest) < 2:
		return "", o, errors.New(`an operation follows a path, as in "POST example.com/graphql#query"`)
	}
	return rest, o, nil
}

func (o operationPattern) String() string {
	switch {
	case o.Kind == "":
		return ""
	case o.Name == "":
		return "#" + string(o.Kind)
	}
	return "#" + string(o.Kind) + "=" + o.Name
}

// matches reports whether the pattern, in a deny list or an allow list, applies to op. Until the body has been
// read op is zero, and the request has the benefit of the doubt.
func (o operationPattern) matches(op Operation, denying bool) bool {
	switch {
	case o.Kind == "":
		return true
	case op.Kind == "":
		return !denying
	case op.Kind == opUnread:
		return denying
	case denying:
		o.Name, op.Name = strings.ToLower(o.Name), strings.ToLower(op.Name)
	}
	return o.Kind == op.Kind && (o.Name == "" || segmentMatches(o.Name, op.Name))
}

func (o operationPattern) covers(other operationPattern) bool {
	return o.Kind == "" || o.Kind == other.Kind && (o.Name == "" || segmentMatches(o.Name, other.Name))
}

func (o operationPattern) mayOverlap(other operationPattern) bool {
	return o.Kind == "" || other.Kind == "" || o.Kind == other.Kind && segmentsMayOverlap(o.Name, other.Name)
}

// matchesRequest reports whether an HTTP rule covers r, of whose path it is given one reading.
func (r *rule) matchesRequest(request Request, path []string, denying bool) bool {
	if r.operation.Kind == OpText && !denying {
		// GitLab names a project by one segment with encoded slashes, and decodes that only after routing.
		if sent := segments(request.Path); strings.Join(sent, "/") == strings.Join(path, "/") {
			path = sent
		}
	}
	return r.operation.matches(request.Operation, denying) && r.matchesHTTP(request.Method, path, denying)
}

// indexBodies returns the rules that name operations by the format that they read, without those operations.
func indexBodies(rules []*rule) map[Body]ruleSet {
	byFormat := map[Body][]*rule{}
	for _, r := range rules {
		if format := bodyOf[r.operation.Kind]; format != "" {
			whole := *r
			whole.operation = operationPattern{}
			byFormat[format] = append(byFormat[format], &whole)
		}
	}
	sets := map[Body]ruleSet{}
	for format, rules := range byFormat {
		sets[format] = newRuleSet(rules)
	}
	return sets
}

// ruleSuffix returns what narrows an HTTP rule to the operation, where a rule can name it.
func (o Operation) ruleSuffix() string {
	switch o.Kind {
	case OpMutation:
		return operationPattern{o.Kind, strings.ReplaceAll(o.Name, "*", "?")}.String()
	case OpQuery, OpText, OpPush:
		return operationPattern{Kind: o.Kind}.String()
	}
	return ""
}
