package run

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/internal/workspace/gittest"
)

const secrets = `
[secrets.github]
file = "/github"
[secrets.anthropic]
file = "/anthropic"
[secrets.own]
file = "/own"
hosts = ["git.corp.test"]
env = ["TOKEN"]
`

func planWith(t *testing.T, config, remotes, annotations string) *Plan {
	p := newPlan(t, config)
	git := exec.Command("sh", "-ec", "git init -q; "+remotes)
	if git.Dir, git.Env = p.Project.Root, gittest.Env(); git.Run() != nil {
		t.Fatal("cannot make the repository")
	}
	for entry := range strings.FieldsSeq(annotations) {
		key, value, _ := strings.Cut(entry, "=")
		p.Annotate(key, value)
	}
	return p
}

func TestAForgesSecretPushesOnlyToTheProjectsRemote(t *testing.T) {
	const origin = "git remote add origin git@github.com:acme/app.git; git remote add upstream https://github.com/other/app"
	for _, c := range [][4]string{
		{origin, "secrets=github", "github.com/acme/app:agent/*", "@github-pr"},
		{origin, "secrets=github git.push=github.com/acme/app:fix/*", "github.com/acme/app:fix/*", "@github-pr"},
		{origin, "secrets=anthropic,own", "", ""},
		{"git remote add fork https://me:pass@git.corp.test/app.git", "secrets=own", "git.corp.test/app:agent/*", ""},
		{"git remote add origin https://git.corp.test/app.git", "secrets=github", "none", "@github-pr"},
		{"git remote add origin ../app", "secrets=github", "none", "@github-pr"},
		{"", "secrets=github", "none", "@github-pr"},
	} {
		p := planWith(t, secrets, c[0], c[1])
		p.mustComplete(t)
		if got := [4]string{c[0], c[1], p.annotation("git.push"), p.annotation("egress.allow")}; got != c {
			t.Errorf("got %q, want %q", got, c)
		}
	}
	wantError(t, planWith(t, secrets, origin, "secrets=github egress.allow=github.com:22").complete(t.Context()), "may push only agent/*")
}

func TestARunAsksAndKeepsToItsOwnKeysUnlessToldOtherwise(t *testing.T) {
	for _, c := range [][3]string{
		{"", "secrets=anthropic", "ask attached true"},
		{"", "", "ask attached "},
		{"", "egress.ask-when=always", "ask always "},
		{"", "secrets=anthropic secrets.exclusive=false egress.mode=enforce", "enforce  false"},
		{"[limits]\negress_modes = ['enforce']", "", "  "},
		{"[profiles.learn]\negress.mode = 'audit'", "profile=learn", "  "},
	} {
		p := planWith(t, secrets+c[0], "", c[1])
		p.mustComplete(t)
		if got := p.annotation("egress.mode") + " " + p.annotation("egress.ask-when") + " " + p.annotation("secrets.exclusive"); got != c[2] {
			t.Errorf("%q with %q: got %q, want %q", c[1], c[0], got, c[2])
		}
	}
}
