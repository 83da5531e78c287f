package inspect

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/policy"
)

const (
	typeEvents = "text/event-stream"
	// codeInvalidParams is what MCP's servers answer to a call of a tool that they do not have.
	codeInvalidParams = -32602
	maxID             = 1024
)

var (
	// oauthForm matches a form that no server could take for JSON-RPC, once it has none of that protocol's fields.
	oauthForm = lazyregexp.New(`^[a-z_]+=[\w.~%+:/*=-]*(&[a-z_]+=[\w.~%+:/*=-]*)*$`)
	rpcField  = lazyregexp.New(`(^|&)(jsonrpc|method|params)=`)
)

// MCP reads the JSON-RPC messages of a request to an MCP server, alone or in a batch.
type MCP struct {
	requests []rpcRequest // the messages that await an answer
	isBatch  bool
	lists    bool
}

type rpcRequest struct {
	id json.RawMessage
	op policy.Operation
}

// Parse implements [Parser]. Only a call of a tool is an operation. Any body must be JSON, since many servers
// ignore its type, but for the forms with which a client signs in.
func (m *MCP) Parse(r *http.Request, body io.Reader) (ops []policy.Operation, err error) {
	data, err := io.ReadAll(body)
	if err != nil {
		return nil, err
	}
	kind, err := mediaType(r)
	if err != nil || len(data) == 0 || kind == typeForm && oauthForm.Match(data) && !rpcField.Match(data) {
		return nil, err
	}
	if kind != typeJSON {
		return nil, errors.New("JSON-RPC must be sent with the Content-Type " + typeJSON)
	}
	root, err := parseJSON(data)
	if err != nil {
		return nil, err
	}
	messages, err := batch(root)
	if err != nil {
		return nil, err
	}
	m.isBatch = root.IsArray()
	for _, message := range messages {
		op, err := m.parseMessage(message)
		if err != nil {
			return nil, err
		}
		if op.Kind != "" {
			ops = append(ops, op)
		}
	}
	// Newer clients repeat the tool's name in a header, by which a proxy before the server may route the call.
	for _, method := range r.Header.Values("Mcp-Method") {
		if names := r.Header.Values("Mcp-Name"); strings.EqualFold(method, "tools/call") && (len(ops) != 1 || len(names) > 1 || len(names) == 1 && names[0] != ops[0].Name) {
			return nil, errors.New("its Mcp-Method or Mcp-Name header differs from it")
		}
	}
	return ops, nil
}

func (m *MCP) parseMessage(message gjson.Result) (op policy.Operation, err error) {
	fields, err := members(message)
	if err != nil || !fields["method"].Exists() {
		return op, err
	}
	method, ok := text(fields["method"])
	if !ok || !isPrintable(method) {
		return op, errors.New(`its "method" is not a string of printable ASCII`)
	}
	switch strings.ToLower(method) {
	case "tools/list":
		m.lists = true
	case "tools/call":
		params, err := members(fields["params"])
		if err != nil {
			return op, err
		}
		op.Kind = policy.OpTool
		if op.Name, ok = text(params["name"]); !ok || op.Name == "" {
			return op, errors.New("a call in it names no tool")
		}
	}
	if id := fields["id"]; id.Exists() && len(id.Raw) <= maxID {
		m.requests = append(m.requests, rpcRequest{json.RawMessage(id.Raw), op})
	}
	return op, nil
}

// Refusal implements [Parser]. It is an error for each request of the body, so that the client's session goes on.
func (m *MCP) Refusal(r *http.Request, why func(policy.Operation) string) *Answer {
	var answers []any
	for _, request := range m.requests {
		answers = append(answers, map[string]any{
			"jsonrpc": "2.0", "id": request.id, "error": map[string]any{"code": codeInvalidParams, "message": why(request.op)},
		})
	}
	// A client of the older transport expects answers on its event stream, and looks at this one only if it is a failure.
	status := http.StatusForbidden
	if accepts := strings.Join(r.Header.Values("Accept"), ","); strings.Contains(accepts, typeEvents) && strings.Contains(accepts, typeJSON) {
		status = http.StatusOK
	}
	switch {
	case answers == nil:
		return nil
	case m.isBatch:
		return jsonAnswer(status, answers)
	}
	return jsonAnswer(status, answers[0])
}
