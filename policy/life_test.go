package policy

import (
	"testing"
	"time"
)

func TestTimeLimits(t *testing.T) {
	if p := mustPolicy(t); p.TTL() != 0 || p.Idle() != 0 {
		t.Errorf("by default the ttl is %v, and the idle time %v", p.TTL(), p.Idle())
	}
	if p := mustPolicy(t, "ttl=1d", "idle= 90m "); p.TTL() != 24*time.Hour || p.Idle() != 90*time.Minute {
		t.Errorf("the ttl is %v, and the idle time %v", p.TTL(), p.Idle())
	}
	for _, pair := range []string{"ttl=0", "ttl=-1h", "ttl=30", "idle=soon", "idle=999999999d"} {
		_, err := New(mustConfig(t, ""), annotate(pair))
		wantError(t, err, "annotation "+AnnotationPrefix+pair[:3])
	}
}

func TestMaxTTLIsALimitAndTheDefault(t *testing.T) {
	cfg := mustConfig(t, "limits.max_ttl = '2h'")
	for want, sandbox := range map[time.Duration]Sandbox{2 * time.Hour: annotate(), time.Hour: annotate("ttl=1h")} {
		if p, err := New(cfg, sandbox); err != nil || p.TTL() != want {
			t.Errorf("%v: got %v, want a ttl of %v", sandbox, err, want)
		}
	}
	_, err := New(cfg, annotate("ttl=121m"))
	wantError(t, err, "a ttl of 2h1m", "limits.max_ttl of 2h")
}

func TestAForkIsInReviewMode(t *testing.T) {
	cfg := mustConfig(t, "default_profile = 'fast'\nprofiles.fast.workspace = 'raw'")
	for want, sandbox := range map[WorkspaceMode]Sandbox{Review: annotate("from=a"), ReadOnly: annotate("from=a", "workspace=readonly")} {
		if p, err := New(cfg, sandbox); err != nil || p.From() != "a" || p.Workspace().Mode != want {
			t.Errorf("%v: got %v, want the mode %s", sandbox, err, want)
		}
	}
	_, err := New(cfg, annotate("from=a", "workspace=direct"))
	wantError(t, err, "workspace=direct cannot go with from=a")
	for _, name := range []string{"../held", ".saving-1", "a/b", "-a", "a b"} {
		_, err := New(cfg, annotate("from="+name))
		wantError(t, err, "not the name of a snapshot")
	}
}
