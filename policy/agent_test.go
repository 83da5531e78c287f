package policy

import (
	"slices"
	"strings"
	"testing"
)

func TestTheHostAddsAndChangesAgents(t *testing.T) {
	cfg, err := ParseConfig("config.toml", []byte("default_image = 'registry.test:5000/dev:1'\r\n[agents.Claude]\r\npackage = '@anthropic-ai/claude-code@2.1.0'\r\nenv.MODEL = 4\r\n"),
		File{"mine.toml", []byte(`[agents.mine]
			command = ["mine", "--say", "a b"]
			allow = "GET|POST api.mine.test/v1/**, @github"
			copy = ["~/.mine/my skills/"]
			files.".mine/config.json" = "{}"
			secrets = "Mine"`)})
	if err != nil {
		t.Fatal(err)
	}
	claude, _ := cfg.Agent("CLAUDE")
	if claude.Package != "@anthropic-ai/claude-code@2.1.0" || claude.Env["MODEL"] != "4" || claude.Env["IS_SANDBOX"] != "1" || claude.Command[0] != "claude" {
		t.Errorf("claude is %+v", claude)
	}
	mine, _ := cfg.Agent("mine")
	if got := strings.Join(slices.Concat(mine.Command, mine.Allow, mine.Copy, mine.Secrets), ";"); got != "mine;--say;a b;GET|POST api.mine.test/v1/**;@github;.mine/my skills;mine" {
		t.Errorf("mine has %s", got)
	}
	if cfg.DefaultImage != "registry.test:5000/dev:1" {
		t.Errorf("the default image is %s", cfg.DefaultImage)
	}
	if other, _ := mustConfig(t, "").Agent("claude"); other.Env["MODEL"] != "" {
		t.Error("one configuration has changed the built-in entry")
	}
	_, err = cfg.Agent("cluade")
	wantError(t, err, `did you mean "claude"?`)
	_, err = cfg.Agent("aider")
	wantError(t, err, "claude, codex, gemini, mine, shell")
}

func TestBadAgentsAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		"[agents.a]\npackage = 'a'":                    "command is missing",
		"[agents.a]\ncommand = 'a --yes'":              "write each word apart",
		"[agents.claude]\ncommand = ['/bin/claude']":   `package = ""`,
		"[agents.claude]\npackage = '--registry=x'":    "is not an npm package",
		"[agents.claude]\npackage = 'https://x.test/'": "is not an npm package",
		"[agents.claude]\ncopy = ['../other']":         "inside the home directory",
		"[agents.claude]\ncopy = ['~']":                "inside the home directory",
		"[agents.claude]\nfiles.'/etc/passwd' = ''":    "inside the home directory",
		"[agents.claude]\nenv.'A B' = ''":              "the name of a variable",
		"[agents.claude]\nallow = '@nothing'":          "no such preset",
		"[agents.claude]\nsecret = 'anthropic'":        `did you mean "secrets"?`,
		"default_image = 'my image'":                   "is not the name of an image",
	} {
		_, err := ParseConfig("config.toml", []byte(text))
		wantError(t, err, "config.toml: line", want)
	}
}

func TestBuiltInAgentsHaveValidRules(t *testing.T) {
	for _, a := range mustConfig(t, "").Agents() {
		p := mustPolicy(t, "egress.allow="+strings.Join(slices.Concat(a.Allow, a.Optional), ","), "egress.deny="+strings.Join(a.Telemetry, ","))
		for _, name := range a.Secrets {
			expect(t, p, []string{services[name].hosts}, nil)
		}
	}
}

func TestACredentialIsKnownByItsStart(t *testing.T) {
	claude, _ := mustConfig(t, "").Agent("claude")
	for value, want := range map[string]string{"sk-ant-oat01-x": "claude-code", "sk-ant-oat02-x": "claude-code", "sk-ant-api03-x": "anthropic", "other": "anthropic"} {
		if got := claude.SecretFor(value); got != want {
			t.Errorf("%s is taken for %s, want %s", value, got, want)
		}
	}
}

func TestAnAPIKeyDoesNotOutrankASubscription(t *testing.T) {
	cfg := mustConfig(t, "secrets.anthropic.file = '/a'\nsecrets.claude-code.file = '/b'\nprofiles.team.secrets = 'anthropic'")
	for _, c := range []struct{ profile, secrets, variable, warning string }{
		{"claude", "", "CLAUDE_CODE_OAUTH_TOKEN", ""},
		{"claude", "anthropic", "ANTHROPIC_API_KEY", ""},
		{"team", "", "ANTHROPIC_API_KEY", ""},
		{"team", "claude-code", "CLAUDE_CODE_OAUTH_TOKEN", ""},
		{"", "anthropic,claude-code", "CLAUDE_CODE_OAUTH_TOKEN", `"anthropic" is left out`},
	} {
		p, err := New(cfg, annotate("profile="+c.profile, "secrets="+c.secrets, "egress.allow=@anthropic"))
		if err != nil {
			t.Fatal(err)
		}
		if got := p.Secrets(); len(got) != 1 || got[0].Env[0] != c.variable {
			t.Errorf("%+v: the secrets are %v", c, secretNames(got))
		}
		if got := strings.Join(p.Warnings(), "\n"); !strings.Contains(got, c.warning) || c.warning == "" && got != "" {
			t.Errorf("%+v: the warnings are %q", c, got)
		}
	}
}
