package inspect

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/agentbox/agentbox/policy"
)

// read parses a body, and checks what holds for all of them: the request keeps its bytes, and a refusal can be made.
func read(t *testing.T, format policy.Body, contentType, body string) ([]policy.Operation, error) {
	t.Helper()
	r := httptest.NewRequest("POST", "/", strings.NewReader(body))
	r.Header.Set("Content-Type", contentType)
	var budget Budget
	held, p := budget.Open(), New(format)
	ops, err := Read(r, p, held)
	if left, _ := io.ReadAll(r.Body); string(left) != body {
		t.Errorf("the body %.100q became %.100q", body, left)
	}
	if a := p.Refusal(r, func(policy.Operation) string { return "no" }); a != nil && a.ContentType == typeJSON && !json.Valid(a.Body) {
		t.Errorf("the refusal of %.100q is %q", body, a.Body)
	}
	if held.Close(); budget.held.Load() != 0 {
		t.Errorf("%d bytes are still held", budget.held.Load())
	}
	return ops, err
}

func packet(line string) string { return string(appendPacket(nil, []byte(line))) }

var command = strings.Repeat("a", 40) + " " + strings.Repeat("b", 40) + " refs/heads/a"

func TestBodiesPastALimitAreRefused(t *testing.T) {
	call := `{"method": "tools/call", "params": {"name": "a"}}`
	for _, c := range []struct {
		format     policy.Body
		body, want string
	}{
		{policy.BodyPush, strings.Repeat(packet(command), MaxOperations) + "0000" + strings.Repeat("x", 2*MaxBody), "<nil>"},
		{policy.BodyPush, strings.Repeat(packet(command), MaxOperations+1) + "0000", "limit of 1000 operations"},
		{policy.BodyPush, strings.Repeat(packet("shallow "+command[:40]), MaxBody/50) + "0000", "limit of 4 MiB"},
		{policy.BodyPush, packet(command+strings.Repeat("a", maxName)) + "0000", "limit of 1024 bytes"},
		{policy.BodyMCP, call + strings.Repeat(" ", MaxBody-len(call)), "<nil>"},
		{policy.BodyMCP, call + strings.Repeat(" ", MaxBody), "limit of 4 MiB"},
		{policy.BodyMCP, "[" + strings.Repeat(call+",", MaxOperations) + call + "]", "limit of 1000 operations"},
		{policy.BodyMCP, strings.Repeat("[", maxDepth+1) + strings.Repeat("]", maxDepth+1), "limit of 128"},
		{policy.BodyMCP, `{"params": {"arguments": [{"a": 1, "\u0061": 2}]}}`, "duplicate key"},
		{policy.BodyGraphQL, `{"query": "` + strings.Repeat("{a", 100000) + `"}`, "limit of 15000 tokens"},
		{policy.BodyGraphQL, `{"query": "{a(b:` + strings.Repeat("[", 1<<20) + `"}`, "limit of 15000 tokens"},
		{policy.BodyGitLab, `{"a": "` + strings.Repeat("a", MaxBody) + `"}`, "limit of 4 MiB"},
	} {
		if _, err := read(t, c.format, typeJSON, c.body); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s %.60q: got %v, want %q", c.format, c.body, err, c.want)
		}
	}
}

func TestAllRequestsShareOneBudget(t *testing.T) {
	var budget Budget
	other := budget.Open()
	_ = other.take(MaxHeld)
	try := func() error {
		held := budget.Open()
		defer held.Close()
		_, err := Read(httptest.NewRequest("POST", "/", strings.NewReader("0000")), new(Push), held)
		return err
	}
	if err := try(); err == nil || !strings.Contains(err.Error(), "limit of 64 MiB") {
		t.Errorf("past the budget: %v", err)
	}
	if other.Close(); try() != nil {
		t.Error("the budget was not given back")
	}
}

func FuzzPush(f *testing.F) {
	f.Add(packet(command+"\x00report-status side-band-64k push-options\n") + packet(command+"b") + "0000" + packet("ci.skip") + "0000PACK")
	f.Add(packet("shallow "+command[:40]) + packet("push-cert\x00report-status") + packet(command) + "0000")
	f.Fuzz(func(t *testing.T, body string) {
		ops, err := read(t, policy.BodyPush, "", body)
		if err != nil {
			return
		}
		// As a server reads it: every packet before the first flush that is no "shallow" is a command.
		var refs []string
		for size := 0; ; body = body[size:] {
			if _, _ = fmt.Sscanf(body[:4], "%x", &size); size == 0 {
				break
			}
			if line, _, _ := strings.Cut(strings.TrimSuffix(body[4:size], "\n"), "\x00"); !strings.HasPrefix(line, "shallow ") {
				refs = append(refs, strings.SplitN(line, " ", 3)[2])
			}
		}
		if !slices.EqualFunc(ops, refs, func(op policy.Operation, ref string) bool { return op.Name == ref }) {
			t.Errorf("got %v, and a server would update %q", ops, refs)
		}
	})
}

func FuzzGraphQL(f *testing.F) {
	f.Add(`query A($a: [Int!] = [1]) { a(b: """c""") } `, `b: a(c: "\"") @d ...e`)
	f.Add("fragment e on M { ...e } # a\n", "... { a }")
	f.Fuzz(func(t *testing.T, before, fields string) {
		_, _ = read(t, policy.BodyGraphQL, typeJSON, before)
		// Whatever else a valid document has, a line end closes its last comment, and the mutation after that counts.
		query, _ := json.Marshal(before + "mutation {" + fields + "}\nmutation Last { alias: merge }")
		ops, err := read(t, policy.BodyGraphQL, typeJSON, `{"query":`+string(query)+"}")
		if err == nil && !slices.Contains(ops, policy.Operation{Kind: policy.OpMutation, Name: "merge"}) {
			t.Errorf("%s has only %v", query, ops)
		}
	})
}

func FuzzMCP(f *testing.F) {
	f.Add(`{"id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"name": "b"}}}`)
	f.Add(`{"Method": "tools\/call", "param\u017f": {"name": "\ud800\u0061"}}`)
	f.Fuzz(func(t *testing.T, body string) {
		ops, err := read(t, policy.BodyMCP, typeJSON, body)
		// A decoder that ignores letter case, and takes the last of two keys, must find the same call.
		var message struct {
			Method string
			Params struct{ Name string }
		}
		_ = json.NewDecoder(strings.NewReader(body)).Decode(&message)
		if err == nil && message.Method == "tools/call" && !slices.Equal(ops, []policy.Operation{{Kind: policy.OpTool, Name: message.Params.Name}}) {
			t.Errorf("%q: got %v, and a server would call %q", body, ops, message.Params.Name)
		}
	})
}

func FuzzGitLab(f *testing.F) {
	f.Add(`{"body": "a\n/usr/bin", "position": {"a": ["b"]}}`)
	f.Add("body=a%0A%2Fmerge")
	f.Fuzz(func(t *testing.T, body string) {
		_, _ = read(t, policy.BodyGitLab, typeForm, body)
		var note struct{ Body string }
		_ = json.Unmarshal([]byte(body), &note)
		if _, err := read(t, policy.BodyGitLab, typeJSON, body); err == nil && slices.Contains(strings.Split(note.Body, "\n"), "/merge") {
			t.Errorf("%q would merge", body)
		}
	})
}

// filtered returns a response's body once the tools whose names do not start with "a" have been hidden.
func filtered(contentType string, body io.Reader) (string, error) {
	response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {contentType}}, Body: io.NopCloser(body)}
	f := &toolFilter{allowed: func(tool string) bool { return strings.HasPrefix(tool, "a") }, held: new(Budget).Open(), lists: true}
	if err := f.filter(response); err != nil {
		return "", err
	}
	data, err := io.ReadAll(response.Body)
	return string(data), err
}

func TestToolsAreTakenOutOfLists(t *testing.T) {
	const list, short = `{"id":1,"result":{"tools":[{"name":"b"},{"name":"a","max":1e999},{}],"nextCursor":"c"}}`, `{"id":1,"result":{"tools":[{"name":"a","max":1e999}],"nextCursor":"c"}}`
	const other = `{"result":{"structuredContent":{"tools":[{"name":"b"}]}}}`
	for _, c := range [][3]string{
		{typeJSON, list, short},
		{typeJSON + "; charset=utf-8", "[" + other + "," + list + "]", "[" + other + "," + short + "]"},
		{typeEvents, ": ping\n\nid: 1\ndata: " + list + "\n\ndata: " + other + "\n\n", ": ping\n\nid: 1\ndata: " + short + "\n\ndata: " + other + "\n\n"},
		{typeEvents, "data:" + list[:8] + "\r\n:a\r\ndata:" + list[8:] + "\r\r", ":a\ndata: " + short[:8] + " " + short[8:] + "\n\n"},
	} {
		if got, err := filtered(c[0], iotest.OneByteReader(strings.NewReader(c[1]))); got != c[2] || err != nil {
			t.Errorf("%q: got %q, %v", c[1], got, err)
		}
	}
	for _, contentType := range []string{typeJSON, typeEvents} {
		if _, err := filtered(contentType, bytes.NewReader(make([]byte, MaxList+1<<20))); !strings.Contains(fmt.Sprint(err), "limit of 16 MiB") {
			t.Errorf("%s past the limit: %v", contentType, err)
		}
	}
}

func FuzzToolLists(f *testing.F) {
	f.Add(`{"result": {"tools": [{"name": "a"}, {"name": "b"}]}}`)
	f.Add("data: [{\"result\":\r\ndata: {\"tools\": [1]}}]\n\n: a\n")
	f.Fuzz(func(t *testing.T, body string) {
		if once, _ := filtered(typeJSON, strings.NewReader(body)); json.Valid([]byte(once)) != json.Valid([]byte(body)) {
			t.Errorf("%q became %q", body, once)
		}
		if got, _ := filtered(typeEvents, strings.NewReader(body)); !strings.ContainsAny(body, "\r\"") && got != body {
			t.Errorf("%q, which has no list, became %q", body, got)
		}
	})
}
