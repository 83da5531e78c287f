package policy

import (
	"fmt"
	"strings"
	"testing"
)

const teamConfig = `
default_profile = "team"

[profiles.team]
egress.allow = ["@anthropic", "GET docs.test/**"]
egress.deny = ["gist.github.com"]
secrets = ["anthropic"]
ingress = [8080]
vm.cpus = 4

[profiles.cloud]
"egress.allow-private" = ["169.254.169.254:80", "127.0.0.1:11434", "**"]
kubernetes_namespaces = ["infra"]

[profiles.node]
egress.allow = "@npm"

[secrets.anthropic]
file = "/etc/agentbox/secrets/anthropic"

[secrets.ci]
command = ["mint", "a token"]
hosts = ["git.test", "POST api.test:8443/v1/**"]
env = "GITHUB_TOKEN"
kubernetes_namespaces = ["ci"]
`

func mustNew(t *testing.T, config string, s Sandbox) *Policy {
	t.Helper()
	p, err := New(mustConfig(t, config), s)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func pod(namespace string, pairs ...string) Sandbox {
	s := annotate(pairs...)
	s.Pod, s.Namespace = true, namespace
	return s
}

func TestProfilesAndAnnotationsAddUp(t *testing.T) {
	p := mustNew(t, teamConfig, annotate("egress.allow=**.github.com", "vm.cpus=1", "ingress=9000"))
	expect(t, p, []string{"api.anthropic.com", "api.github.com"}, []string{"gist.github.com"})
	if s := p.Summary(); p.VM().CPUs != 1 || s.Ingress != "8080,9000" || s.Allow[0].Source != "@anthropic in egress.allow of profile team" {
		t.Errorf("got %+v", s)
	}

	// Naming a profile replaces the default one, but for its deny list.
	p = mustNew(t, teamConfig, annotate("profile=Codex", "egress.allow=**.github.com"))
	expect(t, p, []string{"api.openai.com"}, []string{"api.anthropic.com", "gist.github.com"})
	if p.InterceptsTLS() {
		t.Error("a sandbox with no secret and no HTTP rule needs no CA")
	}
	if got := mustNew(t, teamConfig, annotate("profile=claude")).Summary().Secrets; fmt.Sprint(got) != "[anthropic]" {
		t.Errorf("the built-in profile has the secrets %v", got)
	}
}

func TestWhatTheHostDoesNotGrant(t *testing.T) {
	hostNetwork := annotate("egress.allow-private=localhost:5432")
	hostNetwork.HostNetwork = true
	for want, s := range map[string]Sandbox{
		`did you mean "team"?`:                     annotate("profile=taem"),
		"line 16: profiles.node.egress.allow":      annotate("profile=node"),
		`did you mean "anthropic"?`:                annotate("secrets=antropic"),
		`the profile "cloud" is not for pods`:      pod("web", "profile=cloud"),
		`the secret "ci" is not for pods`:          pod("web", "setup.secrets=ci"),
		`the secret "anthropic" is not for pods`:   pod("ci", "profile=team"),
		"would reach the host's own loopback":      hostNetwork,
		`put "localhost:PORT" in egress.allow-pri`: annotate("egress.allow-private=127.0.0.1:80"),
	} {
		_, err := New(mustConfig(t, teamConfig), s)
		wantError(t, err, want)
	}
	if s := mustNew(t, teamConfig, pod("ci", "secrets=ci")).Summary(); fmt.Sprint(s.Secrets) != "[ci]" || len(s.Warnings) != 2 {
		t.Errorf("a pod with the default profile: %+v", s)
	}
}

func TestOnlyAHostProfileReachesHostOnlyAddresses(t *testing.T) {
	s := annotate("profile=cloud")
	s.HostNetwork = true
	expect(t, mustNew(t, teamConfig, s),
		[]string{"169.254.169.254:80", "metadata.test:80 at 169.254.169.254", "localhost:11434", "127.0.0.1:11434"},
		[]string{"169.254.169.254:443", "169.254.170.2:80", "localhost:80", "ok.test:11434 at 127.0.0.1"})

	p := mustPolicy(t, "egress.allow-private=localhost:5432")
	expect(t, p, []string{"localhost:5432", "localhost:5432 at 127.0.0.1"}, []string{"localhost:22", "localhost:5432 at 169.254.169.254"})
	if got := fmt.Sprint(p.LoopbackPorts()); got != "[5432]" {
		t.Errorf("got %s", got)
	}
}

func TestSecretsGoOnlyToTheirHosts(t *testing.T) {
	p := mustNew(t, teamConfig, annotate("secrets=ci"))
	for target, want := range map[string]string{
		"api.anthropic.com": "[anthropic]", "GET git.test/x": "[ci]", "api.test:8443": "[ci]", "POST api.test:8443/v1/x": "[ci]",
		"GET api.test:8443/v1/x": "[]", "POST api.test:8443/v1/../x": "[]", "api.test": "[]", "a.git.test": "[]",
	} {
		if got := fmt.Sprint(secretNames(p.SecretsFor(request(t, target)))); got != want {
			t.Errorf("%s: got %s, want %s", target, got, want)
		}
	}
	expect(t, p, nil, []string{"git.test"})
	anthropic, ci := p.Secrets()[0], p.Secrets()[1]
	if anthropic.Env[0] != "ANTHROPIC_API_KEY" || anthropic.GitUser != "" || ci.Prefix != "ghp_" || ci.Command[1] != "a token" {
		t.Errorf("got %+v and %+v", anthropic, ci)
	}
}

const limitsConfig = `
[limits]
egress = ["@anthropic", "@npm", "**.ok.test", "a.test:1-5", "a.test:6-9", "GET|HEAD api.test/pub/**"]
egress_private = ["10.20.0.0/16:*"]
deny = ["bad.ok.test"]
ingress = ["8000-8099"]
secrets = []
profiles = ["codex"]
max_memory = "1Gi"

[secrets.github]
file = "/key"
`

func TestLimits(t *testing.T) {
	cfg := mustConfig(t, limitsConfig)
	for _, pair := range []string{
		"egress.allow=**", "egress.allow=ok.test", "egress.allow=a.ok.test:22", "egress.allow=api.test", "egress.allow=a.test:1-10",
		"egress.allow=api.test/pub/**", "egress.allow=GET api.test/**", "egress.allow=udp://a.ok.test:443", "setup.allow=no.test",
		"egress.allow-private=no.test", "egress.allow-private=10.0.0.0/8", "egress.allow-private=**", "egress.allow-private=localhost:1",
		"ingress=all", "secrets=github", "profile=claude", "profile=codex", "vm.memory=2g",
	} {
		_, err := New(cfg, annotate(pair))
		wantError(t, err, "limits")
	}

	p := mustNew(t, limitsConfig, annotate(
		"egress.allow=*.ok.test, a.test:2-8, GET api.test/pub/*/x", "egress.allow-private=db:5432,10.20.1.0/24", "egress.mode=audit"))
	expect(t, p,
		[]string{"a.ok.test", "db:5432 at 10.20.0.1", "10.20.1.1"},
		[]string{"bad.ok.test", "db:5432 at 10.21.0.1", "db:5432 at 203.0.113.7", "no.test", "lookup no.test", "POST api.test/pub/a/x"})
	if !p.DecideInbound(8000).Permits() || p.DecideInbound(22).Permits() || cfg.VM.Memory != gib || !p.PinsPublicNames() {
		t.Errorf("got %+v and %+v", p.Summary(), cfg.VM)
	}

	_, err := New(mustConfig(t, "limits.egress_modes = ['enforce']"), annotate("egress.mode=audit"))
	wantError(t, err, "limits.egress_modes")
	_, err = New(mustConfig(t, "limits.annotations = false"), annotate("profile=claude", "egress.deny=a.test"))
	wantError(t, err, "egress.deny", "limits.annotations")
	_, err = New(mustConfig(t, "limits.egress = []"), annotate("egress.allow=a.test"))
	wantError(t, err, "limits.egress")
}

func TestDropInsDefinePresetsAndSecrets(t *testing.T) {
	dropIn := File{"drop.toml", []byte("[presets.npm]\nrules = ['mirror.test']\nprivate = true\n[presets.go]\nrules = 'old.test'")}
	cfg, err := ParseConfig("config.toml", []byte("presets.go.rules = 'new.test'\n"+limitsConfig), dropIn)
	if err != nil {
		t.Fatal(err)
	}
	p, err := New(cfg, annotate("setup.allow=@npm"))
	if err != nil {
		t.Fatal(err)
	}
	expect(t, p, []string{"mirror.test", "mirror.test at 10.20.0.1"}, []string{"mirror.test at 10.0.0.1"})
	if preset, _ := cfg.Preset("@go"); preset.Rules[0] != "new.test" {
		t.Errorf("got %+v", preset)
	}
	_, err = ParseConfig("config.toml", nil, File{"drop.toml", []byte("[limits]")})
	wantError(t, err, "drop.toml: line 1")
}

func TestBuiltinPresetsHaveNoWildcards(t *testing.T) {
	for _, preset := range mustConfig(t, "").Presets() {
		if len(preset.Rules) == 0 {
			continue
		}
		p := mustPolicy(t, "egress.allow=@"+preset.Name)
		for _, r := range p.set.allow {
			expect(t, p, []string{r.host.String()}, nil) // a wildcard is no valid target
		}
	}
}

func TestBadSections(t *testing.T) {
	for text, want := range map[string]string{
		"default_profile = 'x'":                       "no profile",
		"[profiles.a]\negress.alow = []":              `line 2: profiles.a.egress.alow: unknown or repeated key; did you mean "egress.allow"?`,
		"[profiles.a]\negress.deny = ['@npm']":        "preset detect",
		"[profiles.a]\negress.allow = ['*.com']":      "line 2",
		"[secrets.a]\nfile = '/a'":                    "hosts is missing",
		"[secrets.a]\nhosts = 'a.test'":               "either file or command",
		"[secrets.a]\nfile = 'a'":                     "absolute",
		"[secrets.a]\nfile = '/a'\nhosts = '**'":      "to anyone",
		"[secrets.'../a']":                            "only letters",
		"[network]\nproxy = 'socks5://u:hunter2@a:1'": "not the URL of a proxy",
		"[network]\nproxy = 'http://u:hunter2@a.test": "line 2",
		"[audit]\nsink = 'tcp://a.test'":              "not a sink",
		"[limits]\negress_modes = ['enforced']":       `did you mean "enforce"?`,
		"[vm]\nmemory = “2Gi”":                        "curly quotes",
	} {
		_, err := ParseConfig("config.toml", []byte(text))
		wantError(t, err, want)
		if err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the password is in %q", err)
		}
	}
}

func TestSecretSettingsThatWouldBeIgnored(t *testing.T) {
	for text, want := range map[string]string{
		"file = '/a'\nttl = '1h'":                      "ttl is for a command",
		"file = '/a'\ngit = false\ngit_user = 'me'":    "git_user",
		"file = '/a'\nheaders = []":                    "line 3: secrets.openai.headers: the list is empty",
		"file = '/a'\nenv = ''":                        "line 3: secrets.openai.env: the list is empty",
		"file = '/a'\nheaders = 'host'":                "Host",
		"file = '/a'\nheaders = 'Proxy-Authorization'": "never reaches",
		"command = ['']":                               "names no program",
	} {
		_, err := ParseConfig("config.toml", []byte("[secrets.openai]\n"+text))
		wantError(t, err, want)
	}
	if s := mustConfig(t, "[secrets.openai]\nfile = '/a'\ngit_user = 'me'").Secrets()[0]; s.GitUser != "me" {
		t.Errorf("git's user is %q", s.GitUser)
	}
}
