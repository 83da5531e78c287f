package live

import (
	"testing"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/policy"
)

func TestRequestsAreStoredBrieflyAndKeepTheirDenialsUnderLowerLimits(t *testing.T) {
	path := t.TempDir() + "/state.json"
	restore := func(limits string) *Policy {
		cfg, err := policy.ParseConfig("config", []byte(limits))
		if err != nil {
			t.Fatal(err)
		}
		base, err := policy.New(cfg, policy.Sandbox{Annotations: map[string]string{"io.agentbox.egress.allow": "own.example"}})
		if err != nil {
			t.Fatal(err)
		}
		p, err := Restore(path, engine.Container{ID: "box"}, base)
		if err != nil {
			t.Fatal(err)
		}
		p.Attach(func(*policy.Policy) {}, func(audit.Record) {})
		return p
	}
	p := restore("")
	for _, name := range []string{"a.example", "b.example", "c.example", "d.example"} {
		change, _ := policy.RequestEgress([]string{name}, []string{"0.0.0.0/0"})
		if err := p.Apply(change); err != nil {
			t.Fatal(err)
		}
	}
	if len(p.state.Changes) > 2 {
		t.Errorf("the changes are %v", p.state.Changes)
	}
	if allowed := restore("").Current().Summary().Allow; len(allowed) != 1 || allowed[0].Rule != "d.example" {
		t.Errorf("after a restart, it allows %v", allowed)
	}
	if allowed := restore(`limits.egress = ["own.example"]`).Current().Summary().Allow; len(allowed) != 0 {
		t.Errorf("under lower limits, it allows %v", allowed)
	}
}
