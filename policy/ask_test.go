package policy

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestWhatIsAskedAbout(t *testing.T) {
	limited := "limits.egress = ['ok.test:443', 'GET api.test/**']"
	for _, c := range []struct{ config, target, rule string }{
		{"", "ok.test", "ok.test"},
		{"", "203.0.113.7:22", "203.0.113.7:22"},
		{"", "PUT api.test/a", "PUT api.test/a"},
		{"", "PUT api.test/" + strings.Repeat("a", maxAskedPath), ""},
		{"", "GET api.test/pub/a", ""},
		{"", "no.test", ""},
		{"", "10.0.0.7", ""},
		{"", "metadata.google.internal:80", ""},
		{"", "udp://ok.test:123", ""},
		{limited, "ok.test", "ok.test:443"},
		{limited, "ok.test:80", ""},
		{limited, "PUT api.test/a", ""},
		{limited, "GET api.test/a", "GET api.test/a"},
	} {
		p, err := New(mustConfig(t, c.config), annotate("egress.mode=Ask", "egress.deny=no.test", "egress.allow=GET api.test/pub/**"))
		if err != nil {
			t.Fatal(err)
		}
		r, _ := ParseRequest(c.target)
		d := p.DecideQuestion(Question{Request: r})
		if d.Ask != (c.rule != "") || d.Ask && (d.Permits() || d.Fix.Rule != c.rule) {
			t.Errorf("%.40s: got %+v, want the rule %q", c.target, d, c.rule)
		}
		if !d.Ask {
			continue
		}
		change, _ := d.Fix.Change()
		if next, err := p.Apply(change); err != nil || !next.Decide(r).Permits() {
			t.Errorf("%s: %v does not allow it: %v", c.target, change, err)
		}
	}
}

func TestAnAnswerCoversOnlyItsQuestion(t *testing.T) {
	p := mustPolicy(t, "egress.mode=ask", "egress.allow=GET api.test", "egress.deny=DELETE ok.test")
	for question, targets := range map[string]map[string]bool{
		"ok.test":        {"ok.test": true, "PUT ok.test/a": true, "DELETE ok.test/a": false, "ok.test:80": false, "a.ok.test": false, "udp://ok.test:443": false},
		"PUT api.test/a": {"PUT api.test/a": true, "PUT api.test/b": false, "POST api.test/a": false},
		"api.test":       {"PUT api.test/a": false},
		"10.0.0.7":       {"10.0.0.7": false},
	} {
		once, _ := ParseRequest(question)
		for target, want := range targets {
			r, _ := ParseRequest(target)
			r.AllowedOnce = &once
			if got := p.Decide(r); got.Permits() != want {
				t.Errorf("with %s allowed once, %s gets %v", question, target, got)
			}
		}
	}
	r, _ := ParseRequest("ok.test")
	r.AllowedOnce = &Request{Name: r.Name, Port: r.Port}
	if mustPolicy(t).Decide(r).Permits() {
		t.Error("an answer counts outside ask mode")
	}
}

func TestTheHostCanForbidAsking(t *testing.T) {
	cfg := mustConfig(t, "limits.egress_modes = ['enforce', 'audit']")
	if _, err := New(cfg, annotate("egress.mode=ask")); err == nil || !strings.Contains(err.Error(), "limits.egress_modes") || cfg.AllowsAsking() {
		t.Errorf("got %v", err)
	}
	if warnings := mustPolicy(t, "egress.ask-timeout=5m").Warnings(); len(warnings) != 1 {
		t.Errorf("a timeout without the mode gets the warnings %q", warnings)
	}
	for _, notify := range []string{"['notify-send']", "'/usr/bin/logger -t agentbox'"} {
		if _, err := ParseConfig("", []byte("ask.notify = "+notify)); err == nil || !strings.Contains(err.Error(), "absolute path") {
			t.Errorf("%s: got %v", notify, err)
		}
	}
}

func TestPushesMutationsAndToolsAreAskedAbout(t *testing.T) {
	p := mustPolicy(t, "egress.mode=ask", "egress.allow=github.com,@github-pr,mcp.test", "egress.allow-private=git.corp.test",
		"git.push=github.com/acme/app:agent/*,git.corp.test/app:agent/*", "mcp.tools=mcp.test:search", "egress.deny=POST api.github.com/graphql#mutation=deleteRef")
	push := func(ref, to string) Operation { return Operation{OpPush, "refs/heads/" + ref, "1", to} }
	const app, graphql = "POST github.com/acme/app.git/git-receive-pack", "POST api.github.com/graphql"
	for _, c := range []struct {
		target, addr string
		ops          []Operation
		shown        string
	}{
		{app, "", []Operation{push("main", "2"), push("next", "3")}, "push to github.com:443/acme/app.git: refs/heads/main 1..2, refs/heads/next 1..3"},
		{app, "", []Operation{push("main", "2"), push("old", "0")}, ""},
		{app, "", slices.Repeat([]Operation{push("main", "2")}, maxAskedOperations+1), ""},
		{"POST git.corp.test/app.git/git-receive-pack", "10.0.0.7", []Operation{push("main", "2")}, "push to git.corp.test:443/app.git: refs/heads/main 1..2"},
		{app, "10.0.0.7", []Operation{push("main", "2")}, ""},
		{graphql, "", []Operation{{Kind: OpMutation, Name: "mergePullRequest"}}, "POST api.github.com:443/graphql: mutation mergePullRequest"},
		{graphql, "", []Operation{{Kind: OpMutation, Name: "deleteRef"}}, ""},
		{"POST mcp.test/mcp", "", []Operation{{Kind: OpTool, Name: "write"}}, "POST mcp.test:443/mcp: tool write"},
		{"PUT github.com/acme/app/x", "", nil, "PUT github.com:443/acme/app/x"},
		{"github.com:22", "", nil, ""},
		{"203.0.113.7:22", "", nil, ""},
	} {
		r, _ := ParseRequest(c.target)
		if c.addr != "" {
			r.Addr = netip.MustParseAddr(c.addr)
		}
		q := Question{r, c.ops}
		d := p.DecideQuestion(q)
		if d.Ask != (c.shown != "") || d.Ask && q.String() != c.shown {
			t.Errorf("%.100s: got %+v, want %q", q, d, c.shown)
		}
		if !d.Ask {
			continue
		}
		once := q.AllowOnce(r)
		if !p.DecideOperations(once, c.ops).Permits() {
			t.Errorf("%s: once does not allow it", q)
		}
		for _, op := range c.ops {
			if op.Name += "2"; p.DecideOperations(once, []Operation{op}).Permits() {
				t.Errorf("%s: once allows %s too", q, op)
			}
		}
		change, _ := d.Fix.Change()
		if next, err := p.Apply(change); err != nil || !next.DecideOperations(r, c.ops).Permits() {
			t.Errorf("%s: %v does not allow it: %v", q, change, err)
		}
	}
}

func TestAnAnswerAboutAHostOrAPathLeavesItsBodiesToBeJudged(t *testing.T) {
	p := mustPolicy(t, "egress.mode=ask", "git.push=github.com/acme/app:agent/*")
	host, _ := ParseRequest("api.github.com")
	r, _ := ParseRequest("POST api.github.com/graphql")
	r = Question{Request: r}.AllowOnce(Question{Request: host}.AllowOnce(r))
	if d := p.Decide(Question{Request: host}.AllowOnce(host)); !d.Permits() || !d.Inspect || len(p.Bodies(r)) == 0 {
		t.Errorf("the connection gets %+v, and its bodies are read as %v", d, p.Bodies(r))
	}
	merge := []Operation{{Kind: OpMutation, Name: "mergePullRequest"}}
	if d := p.DecideOperations(r, merge); d.Permits() || !d.Ask {
		t.Errorf("a merge gets %+v", d)
	}
}
