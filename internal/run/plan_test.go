package run

import (
	"fmt"
	"slices"
	"testing"

	"github.com/agentbox/agentbox/policy"
)

func newPlan(t *testing.T, config string) *Plan {
	t.Helper()
	cfg, err := policy.ParseConfig("config", []byte(config))
	if err != nil {
		t.Fatal(err)
	}
	p, err := NewPlan(t.Context(), callerAt("/nonexistent"), cfg, "", t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func (p *Plan) mustComplete(t *testing.T) {
	t.Helper()
	if err := p.complete(t.Context()); err != nil {
		t.Fatal(err)
	}
}

func (p *Plan) annotation(key string) string { return p.Spec.Annotations[policy.AnnotationPrefix+key] }

func TestOffersYieldToTheHostAndTheUser(t *testing.T) {
	p := newPlan(t, "[limits]\negress = ['a.test', 'b.test']")
	p.Annotate("ttl", "1h")
	p.Annotate("io.agentbox.ttl", "2h")
	p.Annotate("egress.allow", "a.test")
	p.Offer("ttl", "3h", "idle", "1h")
	p.Offer("egress.allow", "beyond.test")
	p.Offer("egress.allow", "b.test")
	p.mustComplete(t)
	if got := []string{p.annotation("ttl"), p.annotation("idle"), p.annotation("egress.allow")}; !slices.Equal(got, []string{"2h", "", "a.test\nb.test"}) {
		t.Errorf("got %q", got)
	}
	p.Annotate("egress.allow", "beyond.test")
	wantError(t, p.complete(t.Context()), "beyond.test")
}

func TestTheVMIsSizedFromTheHost(t *testing.T) {
	for _, c := range []struct {
		config string
		memory policy.Size
		cpus   int
		want   string
	}{
		{"", 2 * gib, 1, " "}, // The defaults are larger.
		{"", 4*gib - gib/8, 2, "2816Mi "},
		{"", 6 * gib, 4, "4Gi 4"},
		{"", 23 * gib, 4, "11Gi 4"},
		{"", 512 * gib, 96, "16Gi 8"},
		{"[limits]\nmax_memory = '3Gi'\nmax_cpus = 3", 64 * gib, 16, "3Gi 3"},
		{"[limits]\nannotations = false", 64 * gib, 16, " "},
		{"[vm]\nmemory = '6Gi'\npool = 1", 64 * gib, 16, " "},
		{"default_profile = 'small'\n[profiles.small]\nvm.memory = '1Gi'", 64 * gib, 16, " 8"},
	} {
		p := newPlan(t, c.config)
		var err error
		if p.policy, err = p.Policy(); err != nil {
			t.Fatal(err)
		}
		p.offerSize(c.memory, c.cpus)
		for _, offer := range p.offers {
			p.consider(offer)
		}
		if got := p.annotation("vm.memory") + " " + p.annotation("vm.cpus"); got != c.want {
			t.Errorf("%v and %d CPUs with %q: got %q, want %q", c.memory, c.cpus, c.config, got, c.want)
		}
	}
}

func TestPortsStayWithinIngress(t *testing.T) {
	p := newPlan(t, "[limits]\ningress = '3000-3999'")
	p.Ports = []Port{{1, 3000}}
	p.Annotate("ingress", "3000,3005,3100-3199")
	p.mustComplete(t)
	if want := []Port{{1, 3000}, {3005, 3005}}; !slices.Equal(p.Ports, want) {
		t.Errorf("got %v, want %v", p.Ports, want)
	}
	p.Ports = []Port{{80, 80}, {3001, 3001}}
	err := p.complete(t.Context())
	wantError(t, err, "limits.ingress is 3000-3999")
	wantError(t, err, "port 3001")
}

func TestARunJoinsOnlyASandboxThatHasItsPolicy(t *testing.T) {
	plan := func(agent string, flags ...string) *Plan {
		p := newPlan(t, "")
		p.Spec.Mounts = nil
		for _, rule := range flags {
			p.Annotate("egress.allow", rule)
		}
		p.MarkAsked()
		if agent != "" {
			p.Annotate("egress.allow", agent)
		} else {
			p.Offer("egress.allow", "registry.test")
		}
		p.mustComplete(t)
		return p
	}
	running := plan("@anthropic", "a.test", "b.test").Spec
	for p, want := range map[*Plan]string{
		plan("@anthropic", "b.test", "a.test"): "",
		plan("", "a.test", "b.test"):           "",
		plan("@openai", "a.test", "b.test"):    "no egress.allow=@openai",
		plan("@anthropic", "a.test"):           "flags or a project policy that this run does not have",
	} {
		if got := p.difference(running); got != want {
			t.Errorf("%q: got %q, want %q", p.annotation("egress.allow"), got, want)
		}
	}
}

func TestParsePort(t *testing.T) {
	untidy := " 8080:80/TCP\r"
	for text, want := range map[string]Port{
		"80": {80, 80}, untidy: {8080, 80}, "127.0.0.1:1:2": {1, 2}, "localhost:3000": {3000, 3000}, "0:80": {0, 80}, "127.0.0.1::80": {0, 80},
	} {
		if got, err := ParsePort(text); got != want || err != nil {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
	for text, phrase := range map[string]string{
		"0.0.0.0:80:80": "127.0.0.1 only", "[::]:80:80": "127.0.0.1 only", "10.0.0.1:80": "127.0.0.1 only", "53/udp": "only TCP",
		"": "not a port", "0": "not a port", "65536": "not a port", "80-90": "not a port",
	} {
		_, err := ParsePort(text)
		wantError(t, err, phrase)
	}
}

func FuzzParsePort(f *testing.F) {
	f.Add("127.0.0.1:8080:80/tcp")
	f.Fuzz(func(t *testing.T, text string) {
		if port, err := ParsePort(text); err == nil {
			if again, err := ParsePort(fmt.Sprintf("%d:%d", port.Host, port.Guest)); again != port || err != nil {
				t.Errorf("%q gives %v, and then %v, %v", text, port, again, err)
			}
		}
	})
}
