package policy

import (
	"strings"
	"testing"
	"time"
)

const requestConfig = `
[profiles.open]
egress.allow = ["profile.example", "203.0.113.9"]
egress.deny = ["never.example"]
setup.allow = ["setup.example"]
`

func requestBase(t testing.TB, more string) *Policy {
	t.Helper()
	cfg, err := ParseConfig("config", []byte(requestConfig+more))
	if err != nil {
		t.Fatal(err)
	}
	p, err := New(cfg, Sandbox{Profile: "open", HostNetwork: true})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func requestOf(p *Policy, allow, deny string) (*Policy, error) {
	c, err := RequestEgress(strings.Fields(allow), strings.Fields(deny))
	if err != nil {
		return nil, err
	}
	return p.Apply(c)
}

func reaches(t testing.TB, p *Policy, target string) bool {
	t.Helper()
	r, err := ParseTarget(target)
	if err != nil {
		t.Fatal(err)
	}
	_, d := p.Check(r)
	return d.Verdict == Allow
}

func TestEachRequestReplacesTheLast(t *testing.T) {
	p := requestBase(t, "")
	for _, c := range []struct{ allow, deny, reached, refused string }{
		{"", "", "profile.example setup.example", "asked.example"},
		{"*.asked.example 198.51.100.7 2001:db8::/32 never.example", "", "profile.example a.b.asked.example 198.51.100.7:22 [2001:db8::1]:22", "asked.example never.example"},
		{"203.0.113.64/30", "203.0.113.0/24", "203.0.113.65 profile.example", "203.0.113.9 203.0.113.68 a.asked.example"},
		{"asked.example", "0.0.0.0/0", "asked.example", "profile.example 203.0.113.9 setup.example"},
		{"other.example", "::/0", "other.example", "asked.example profile.example"},
		{"0.0.0.0/0", "0.0.0.0/0 203.0.113.0/24", "any.example:22 203.0.113.1", "never.example 10.0.0.1"},
		{"", "", "profile.example 203.0.113.9", "any.example setup.example"},
	} {
		var err error
		if p, err = requestOf(p, c.allow, c.deny); err != nil {
			t.Fatal(c, err)
		}
		for want, targets := range map[bool]string{true: c.reached, false: c.refused} {
			for target := range strings.FieldsSeq(targets) {
				if reaches(t, p, target) != want {
					t.Errorf("allowing %q and denying %q: want %s reached to be %v", c.allow, c.deny, target, want)
				}
			}
		}
	}
}

func FuzzRequestsStayWithinTheLimits(f *testing.F) {
	for _, seed := range [][2]string{{"0.0.0.0/0", ""}, {"a.example,outside.test", "::/0"}, {"198.51.100.1 10.0.0.1", "198.0.0.0/8"}, {"203.0.113.1", "::ffff:0:0/96 203.0.0.0/8"}} {
		f.Add(seed[0], seed[1])
	}
	base := requestBase(f, `[limits]
egress = ["profile.example", "setup.example", "a.example", "203.0.113.0/24:*"]`)
	f.Fuzz(func(t *testing.T, allow, deny string) {
		p, err := requestOf(base, allow, deny)
		for _, target := range []string{"outside.test", "198.51.100.1", "10.0.0.1", "never.example"} {
			if err == nil && reaches(t, p, target) {
				t.Errorf("%s is reached", target)
			}
		}
	})
}

func TestTemplates(t *testing.T) {
	cfg, err := ParseConfig("config", []byte(requestConfig+"[templates.Big]\nimage = \" x:1 \"\nprofile = [\"open\"]\ncpus = 4\npool = 2\npause_after = \"10m\""))
	if err != nil {
		t.Fatal(err)
	}
	big, _ := cfg.Template("BIG")
	if big.Image != "x:1" || big.Pool != 2 || big.PauseAfter != 10*time.Minute || big.Annotations["io.agentbox.vm.cpus"] != "4" || big.Annotations["io.agentbox.profile"] != "open" {
		t.Errorf("the template is %+v", big)
	}
	if base, ok := cfg.Template("base"); !ok || base.Image != cfg.DefaultImage || strings.Join(cfg.TemplateNames(), " ") != "base big" {
		t.Errorf("base is %+v, among %q", base, cfg.TemplateNames())
	}
	for text, want := range map[string]string{
		"[templates.a]\npool = 1":                          "needs an image",
		"[templates.a]\nimage = \"x\"\nprofile = \"shut\"": "line 3",
		"[templates.a]\nimage = \"x\"\nmounts = \"/\"":     "unknown key",
		"[api]\nmax_sandboxes = 0":                         "from 1 to",
	} {
		if _, err := ParseConfig("config", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}
