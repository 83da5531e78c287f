package gateway

import (
	"io"
	"net/http"
	"slices"
	"strconv"

	"github.com/agentbox/agentbox/internal/network/gateway/httprelay"
	"github.com/agentbox/agentbox/internal/network/gateway/inspect"
	"github.com/agentbox/agentbox/policy"
)

// spellings returns r under each name that the search domains make of its own.
func (g *Gateway) spellings(r policy.Request) (all []policy.Request) {
	for _, r.Name = range g.network.Load().resolv.Spellings(r.Name) {
		all = append(all, r)
	}
	return all
}

// checkHead applies the rules that look at more of a request's head than its method and path.
func (g *Gateway) checkHead(r *http.Request, allowed ruling) ruling {
	p := g.policy.Load()
	for _, request := range g.spellings(allowed.request) {
		if secrets := p.ExclusiveSecrets(request); secrets != nil {
			if err := g.cfg.Secrets.Exclude(r, secrets); err != nil {
				return refusal(allowed.request, "%s", err)
			}
		}
		if httprelay.IsUpgrade(r) && p.ForbidsUpgrade(request) {
			return refusal(allowed.request, "the bodies of this host's requests are judged, and what follows an upgrade cannot be")
		}
	}
	return allowed
}

// bodies returns the formats as which the body of any of the requests must be read.
func (g *Gateway) bodies(requests ...policy.Request) (formats []policy.Body) {
	p := g.policy.Load()
	for _, request := range requests {
		for _, spelled := range g.spellings(request) {
			formats = append(formats, p.Bodies(spelled)...)
		}
	}
	slices.Sort(formats)
	return slices.Compact(formats)
}

// decideOperations judges a request by what its body asks for, and returns the ruling on each of those too.
func (g *Gateway) decideOperations(request policy.Request, ops []policy.Operation) (whole ruling, each []ruling) {
	decisions := make([]policy.Decision, len(ops))
	for i, op := range ops {
		one := request
		one.Operation = op
		each = append(each, g.decide(one))
		decisions[i] = each[i].Decision
	}
	return ruling{request, policy.Combine(decisions)}, each
}

// judgedBody is what is left to do for a request once its body has passed.
type judgedBody struct {
	allowed ruling
	held    *inspect.Account
	mcp     *inspect.MCP
}

// judgeBody reads the body of a request that is allowed so far, if a rule calls for that. If it returns false, it
// has answered the request. In any case the caller must close body.held.
func (c *httpConn) judgeBody(w http.ResponseWriter, r *http.Request, allowed ruling) (body judgedBody, ok bool) {
	g, request := c.g, allowed.request
	body.allowed, body.held = allowed, g.held.Open()
	others := overrides(r, request)
	formats := g.bodies(append(others, request)...)
	if len(formats) > 0 && len(others) > 0 {
		c.deny(w, r, refusal(request, "a header overrides the method or path of a request whose body is judged"))
		return body, false
	}

	var logged []ruling
	for _, format := range formats {
		parser := inspect.New(format)
		ops, err := inspect.Read(r, parser, body.held)
		if err != nil {
			result := refusal(request, "its body cannot be judged: %s", err)
			g.observe(KindHTTP, result, nil)
			refuseBody(w, r, parser, result, nil)
			return body, false
		}
		if mcp, isMCP := parser.(*inspect.MCP); isMCP {
			body.mcp = mcp
		}
		if len(ops) == 0 {
			// git's probe needs the server only to ask for a password.
			if format == policy.BodyPush && (r.Header.Get("Authorization") != "" || !slices.ContainsFunc(g.spellings(request), g.policy.Load().ListsRepository)) {
				answer(w, r, inspect.NothingPushed())
				return body, false
			}
			continue
		}
		result, each := g.askAboutOperations(r, request, ops)
		settle(result, each)
		if !result.Permits() {
			g.observeOperations(each)
			refuseBody(w, r, parser, result, each)
			return body, false
		}
		if format == policy.BodyGraphQL || format == policy.BodyGitLab {
			body.allowed = result // Only now is it known which of the HTTP rules applies.
		}
		logged = append(logged, each...)
	}
	g.observeOperations(logged)
	return body, true
}

// settle makes the ruling on each operation agree with that on the whole, since a request goes whole or not at all.
func settle(whole ruling, each []ruling) {
	for i, one := range each {
		switch {
		case whole.Permits() && !one.Permits():
			each[i].Decision = whole.Decision
		case !whole.Permits() && one.Permits():
			each[i].Decision = policy.Decision{Reason: "something else in the same request is not allowed"}
		}
	}
}

var operationKinds = map[policy.OperationKind]Kind{
	policy.OpPush: KindPush, policy.OpQuery: KindGraphQL, policy.OpMutation: KindGraphQL, policy.OpTool: KindMCP,
}

func (g *Gateway) observeOperations(each []ruling) {
	for _, one := range each {
		if kind, ok := operationKinds[one.request.Operation.Kind]; ok {
			g.observe(kind, one, nil)
		} else if !one.Permits() {
			g.observe(KindHTTP, one, nil)
		}
	}
}

// transport wraps next in what the rules need of the response: the uploads that it starts, and its list of tools.
func (b judgedBody) transport(g *Gateway, r *http.Request, next http.RoundTripper) http.RoundTripper {
	if g.policy.Load().ExclusiveSecrets(b.allowed.request) != nil {
		next = g.cfg.Secrets.NoteUploads(next)
	}
	if b.mcp == nil {
		return next
	}
	return b.mcp.HideTools(r, next, func(tool string) bool {
		return slices.ContainsFunc(g.spellings(b.allowed.request), func(spelled policy.Request) bool {
			spelled.Operation = policy.Operation{Kind: policy.OpTool, Name: tool}
			return g.policy.Load().Lists(spelled)
		})
	}, b.held)
}

// refuseBody tells the client why, in its own protocol if it can.
func refuseBody(w http.ResponseWriter, r *http.Request, parser inspect.Parser, whole ruling, each []ruling) {
	reply := parser.Refusal(r, func(op policy.Operation) string {
		if i := slices.IndexFunc(each, func(one ruling) bool { return one.request.Operation == op }); i >= 0 {
			return "agentbox: " + each[i].String()
		}
		return "agentbox: " + whole.String()
	})
	if reply == nil {
		httprelay.Refuse(w, r, http.StatusForbidden, "agentbox denied "+whole.request.String()+": "+whole.String())
		return
	}
	answer(w, r, reply)
}

func answer(w http.ResponseWriter, r *http.Request, reply *inspect.Answer) {
	if reply.AfterBody {
		_, _ = io.Copy(io.Discard, r.Body)
	}
	w.Header().Set("Content-Type", reply.ContentType)
	w.Header().Set("Content-Length", strconv.Itoa(len(reply.Body)))
	w.WriteHeader(reply.Status)
	_, _ = w.Write(reply.Body)
}
