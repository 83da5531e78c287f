package policy

import (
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
