package policy

import (
	"net/netip"
	"strings"
	"testing"
)

// annotate turns "key=value" pairs, without the prefix, into a sandbox.
func annotate(pairs ...string) Sandbox {
	s := Sandbox{Annotations: map[string]string{}}
	for _, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		s.Annotations[AnnotationPrefix+key] = value
	}
	return s
}

func mustConfig(t testing.TB, text string) *Config {
	t.Helper()
	cfg, err := ParseConfig("config.toml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func mustPolicy(t testing.TB, pairs ...string) *Policy {
	t.Helper()
	p, err := New(mustConfig(t, ""), annotate(pairs...))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// request reads "TARGET", "TARGET at ADDRESS" or "lookup NAME".
func request(t testing.TB, s string) Request {
	t.Helper()
	s, isLookup := strings.CutPrefix(s, "lookup ")
	target, addr, hasAddr := strings.Cut(s, " at ")
	r, err := ParseRequest(target)
	if err != nil {
		t.Fatal(err)
	}
	if hasAddr {
		r.Addr = netip.MustParseAddr(addr)
	}
	if isLookup {
		return Request{Protocol: DNS, Name: r.Name}
	}
	return r
}

// expect checks that p permits each request of allowed and none of denied.
func expect(t *testing.T, p *Policy, allowed, denied []string) {
	t.Helper()
	for _, s := range allowed {
		if d := p.Decide(request(t, s)); d.Verdict != Allow {
			t.Errorf("%s: %s: %s", s, d.Verdict, d)
		}
	}
	for _, s := range denied {
		if d := p.Decide(request(t, s)); d.Verdict != Deny {
			t.Errorf("%s: %s: %s", s, d.Verdict, d)
		}
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}
