package policy

import (
	"errors"
	"testing"
	"time"
)

func apply(t *testing.T, p *Policy, action Action, rules string) *Policy {
	t.Helper()
	next, err := p.Apply(Change{action, rules})
	if err != nil {
		t.Fatal(err)
	}
	return next
}

func TestSealing(t *testing.T) {
	p := mustNew(t, teamConfig, annotate("setup.allow=registry.test", "setup.secrets=ci", "setup.timeout=1d12h"))
	sealed := apply(t, p, ActionAllow, "live.test").Sealed()
	expect(t, p, []string{"registry.test"}, []string{"live.test"})
	expect(t, sealed, []string{"api.anthropic.com", "live.test"}, []string{"registry.test", "lookup registry.test"})
	if !p.InSetup() || sealed.InSetup() || len(p.Secrets()) != 2 || len(sealed.Secrets()) != 1 || p.SetupTimeout() != 36*time.Hour {
		t.Errorf("got %+v, then %+v", p.Summary(), sealed.Summary())
	}
}

func TestRevoke(t *testing.T) {
	p := mustPolicy(t, "egress.allow=ok.test,ok.test:22,udp://ok.test:123,*.wild.test,@gitlab")
	expect(t, apply(t, p, ActionRevoke, "ok.test @gitlab"), []string{"a.wild.test"}, []string{"ok.test", "ok.test:22", "udp://ok.test:123", "gitlab.com"})
	expect(t, apply(t, p, ActionRevoke, "ok.test:22"), []string{"ok.test"}, []string{"ok.test:22"})
	expect(t, apply(t, p, ActionRevoke, "ok.test:80"), []string{"ok.test:443"}, []string{"ok.test:80"})
	expect(t, apply(t, p, ActionRevoke, "**"), nil, []string{"ok.test", "a.wild.test"})
	expect(t, apply(t, apply(t, p, ActionAllow, "**"), ActionRevoke, "**"), []string{"ok.test"}, []string{"no.test"})

	revoked := apply(t, p, ActionRevoke, "a.wild.test")
	expect(t, revoked, []string{"b.wild.test"}, []string{"a.wild.test", "lookup a.wild.test"})
	expect(t, apply(t, revoked, ActionAllow, "a.wild.test"), []string{"a.wild.test"}, nil)

	if _, err := p.Apply(Change{ActionRevoke, "no.test"}); !errors.Is(err, ErrNotAllowed) {
		t.Errorf("got %v", err)
	}
}

func TestChangesThatAreRefused(t *testing.T) {
	p := mustNew(t, limitsConfig, annotate())
	for c, want := range map[Change]string{
		{ActionAllow, "no.test"}:               "limits.egress",
		{ActionAllowPrivate, "10.0.0.1"}:       "limits.egress_private",
		{ActionAllow, "bad.ok.test"}:           "limits.deny",
		{ActionAllow, "GET api.test/pub/a"}:    "needs the sandbox's CA",
		{ActionAllowPrivate, "169.254.1.1:80"}: "need a profile",
		{ActionAllow, " "}:                     "no rule",
		{"permit", "a.ok.test"}:                "not an action",
	} {
		_, err := p.Apply(c)
		wantError(t, err, want)
	}
}

func TestAuditMode(t *testing.T) {
	p := mustPolicy(t, "egress.mode=Audit", "egress.allow=GET ok.test/a", "egress.deny=no.test")
	for _, target := range []string{"other.test:22", "lookup other.test", "udp://other.test:123", "POST ok.test/b"} {
		if d := p.Decide(request(t, target)); d.Verdict != WouldDeny || !d.Permits() || d.Fix.Rule == "" {
			t.Errorf("%s: %+v", target, d)
		}
	}
	expect(t, p, []string{"GET ok.test/a"}, []string{"no.test", "udp://no.test:1", "10.0.0.1", "169.254.169.254:80"})
	expect(t, apply(t, p, ActionRevoke, "other.test"), nil, []string{"other.test"})
}

func TestIngress(t *testing.T) {
	onHost := func(pairs ...string) Sandbox {
		s := annotate(pairs...)
		s.HostNetwork = true
		return s
	}
	for _, c := range []struct {
		sandbox Sandbox
		open    bool
	}{
		{annotate(), true}, {annotate("ingress=none"), false}, {annotate("ingress="), false}, {annotate("ingress=22, 79-81"), true},
		{annotate("ingress=22"), false}, {onHost(), false}, {onHost("ingress=80"), true},
	} {
		if d := mustNew(t, "", c.sandbox).DecideInbound(80); d.Permits() != c.open {
			t.Errorf("%+v: %s", c.sandbox, d)
		}
	}
}

func TestRevokingPartOfARule(t *testing.T) {
	for _, c := range []struct{ allow, revoke, kept, gone string }{
		{"a.ok.test b.ok.test:443", "*.ok.test:443", "a.ok.test:80", "a.ok.test:443"},
		{"GET ok.test/a/** POST ok.test", "ok.test/a/**", "POST ok.test/b", "POST ok.test/a/x"},
		{"GET ok.test/repos/**", "ok.test/repos/private/**", "GET ok.test/repos/public", "GET ok.test/repos/private/x"},
		{"GET|PUT ok.test/a/**", "PUT ok.test", "GET ok.test/a/x", "PUT ok.test/a/x"},
		{"203.0.113.7:*", "203.0.113.0/24:22", "203.0.113.7:23", "203.0.113.7:22"},
	} {
		p, err := mustPolicy(t, "egress.allow="+c.allow).Apply(Change{ActionRevoke, c.revoke})
		if err != nil {
			t.Errorf("%+v: %v", c, err)
			continue
		}
		expect(t, p, []string{c.kept}, []string{c.gone})
	}
	for _, apart := range []string{"POST ok.test", "ok.test/b/**", "ok.test/a/x/y", "ok.test:8443/a/x", "udp://ok.test:*"} {
		if _, err := mustPolicy(t, "egress.allow=GET ok.test/a/x").Apply(Change{ActionRevoke, apart}); !errors.Is(err, ErrNotAllowed) {
			t.Errorf("%s: got %v", apart, err)
		}
	}
}

func TestANarrowRuleDoesNotUndoAWideRevocation(t *testing.T) {
	revoked := apply(t, mustPolicy(t, "egress.allow=*.wild.test:*,GET ok.test"), ActionRevoke, "a.wild.test")
	for _, narrow := range []string{"GET a.wild.test/pub", "a.wild.test:443"} {
		_, err := revoked.Apply(Change{ActionAllow, narrow})
		wantError(t, err, `allow "a.wild.test" first`)
	}
	expect(t, apply(t, revoked, ActionAllow, "a.wild.test"), []string{"a.wild.test:22"}, nil)
}
