package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// desk is a user's home, their project and a configuration of the host's, which no other test shares.
type desk struct {
	t                     *testing.T
	home, project, config string
	// env has more of the user's variables.
	env []string
}

// newDesk takes more lines for the configuration.
func newDesk(t *testing.T, config string) *desk {
	d := &desk{t: t, home: t.TempDir(), project: newCheckout(t).dir, config: t.TempDir() + "/config.toml"}
	writeFile(t, d.config, config+fmt.Sprintf("\n[vm]\nallow_emulation = %t\n", os.Getenv("AGENTBOX_LAB_KVM") == ""))
	return d
}

func (d *desk) command(args ...string) []string {
	return slices.Concat([]string{"env", "--chdir=" + d.project, "HOME=" + d.home, "TERM=xterm-256color"}, d.env, []string{"agentbox", "--config", d.config}, args)
}

// name returns one for a sandbox that is removed when the test ends.
func (d *desk) name() string {
	name := unique()
	d.t.Cleanup(func() { agentbox("rm", "-f", name) })
	return name
}

// run is `agentbox run`. Emulated, and beside other tests, npm alone can outlast the usual patience.
func (d *desk) run(args ...string) result {
	return executeWithin(5*patience, nil, d.command(append([]string{"run"}, args...)...)...)
}

func (d *desk) put(path, content string) {
	check(d.t, os.MkdirAll(filepath.Dir(path), 0o755))
	writeFile(d.t, path, content)
}

// useNPM serves packages as the user's npm registry, and makes that the host's @npm.
func (d *desk) useNPM(scheme, packages string) (host string, site *lab.Site) {
	registry, err := lab.NPMRegistry(packages)
	check(d.t, err)
	host, _ = newNames()
	d.env = append(d.env, fmt.Sprintf("npm_config_registry=%s://%s/", scheme, host), fmt.Sprintf("NPM_CONFIG_REGISTRY=%s://%s/", scheme, host))
	d.put(strings.TrimSuffix(d.config, ".toml")+".d/npm.toml", fmt.Sprintf("presets.npm.rules = %q", host))
	return host, serveSite(d.t, registry.ServeHTTP, host)
}

func (r result) omits(t *testing.T, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if strings.Contains(r.stdout+r.stderr, phrase) {
			t.Errorf("want no %q, but %v", phrase, r)
		}
	}
}

// npmImage is busybox with the host's Node.js and npm, wherever its distribution keeps them.
var npmImage = image(lab.Image{
	Name: "lab.test/npm:latest", Programs: []string{"/usr/bin/node"}, Files: map[string]string{"/usr/bin/env": "#!/bin/sh\nexec /bin/env \"$@\"\n"},
	Paths: slices.DeleteFunc([]string{"/usr/bin/npm", "/usr/lib/node_modules/npm", "/usr/share/nodejs", "/usr/share/npm"}, func(path string) bool {
		_, err := os.Lstat(path)
		return err != nil
	}),
})

// packStandIn adds a version of the package @lab/helper to dir. Its program runs its argument as a script.
func packStandIn(t *testing.T, dir, version, postinstall string) {
	source := newDirectory(t)
	check(t, os.Mkdir(source.dir+"/package", 0o755))
	writeFile(t, source.dir+"/package/package.json", fmt.Sprintf(`{"name": "@lab/helper", "version": %q, "bin": {"helper": "helper"}, "scripts": {"postinstall": %q}}`, version, postinstall))
	writeFile(t, source.dir+"/package/helper", "#!/bin/sh\necho helper "+version+"\neval \"$1\"\n")
	source.sh("tar -czf " + dir + "/helper-" + version + ".tgz package").ok(t)
}

func TestAMissingAgentIsInstalledOnceAndStartsReady(t *testing.T) {
	t.Parallel()
	api, telemetry := newNames()
	team, other := newNames()
	newSite(t, lab.Public, api)
	denied, packages := newSite(t, lab.Public, telemetry, team, other), t.TempDir()
	d := newDesk(t, fmt.Sprintf(`default_image = %q
		default_profile = "team"
		profiles.team.egress.allow = %q
		[agents.helper]
		package = "@lab/helper"
		command = ["helper"]
		env.MOOD = "calm"
		files.".helper/settings.json" = '{"trusted": "${PWD}"}'
		copy = [".helper/skills"]
		allow = %q
		telemetry = %q`, npmImage(t), team, api, telemetry))
	packStandIn(t, packages, "1.0.0", fmt.Sprintf("wget -q %s; ls %s > saw 2>&1; true", team, d.project))
	host, registry := d.useNPM("https", packages)
	d.put(d.home+"/.helper/skills/a.md", "a skill")
	d.put(d.home+"/.helper/login", "a token")
	check(t, os.Symlink("../login", d.home+"/.helper/skills/link"))
	d.put(d.project+"/package.json", "{}")

	first := d.run("--name", d.name(), "helper", "--", fmt.Sprintf(`echo $MOOD; cat ~/.helper/settings.json ~/.helper/skills/* /opt/agentbox/helper/lib/*/@lab/helper/saw
		wget -qO- %s; wget -qO- %s; wget -qO- %s; wget -qO- %s/@lab/helper; wget -qO- --post-data=x %[4]s/@lab/helper 2>&1; true`, api, other, telemetry, host))
	first.says(t, "helper 1.0.0", "calm", `"trusted": "`+d.project, "a skill", "hello from "+api, `"dist-tags"`, "403", d.project+": No such file")
	first.tells(t, "Installing @lab/helper", "@npm-install", "skills/link is not copied in", "bad address '"+telemetry)
	first.omits(t, "a token")
	if _, closing, _ := strings.Cut(first.stderr, "has stopped"); !strings.Contains(closing, other) || strings.Contains(closing, telemetry) {
		t.Errorf("want only %s among the denials at the end, but %v", other, first)
	}
	untouched(t, denied)

	requests := len(registry.Requests())
	d.project = newCheckout(t).dir
	second := d.run("--name", d.name(), "helper", "--", "command -v helper")
	second.prints(t, "helper 1.0.0\n/usr/local/bin/helper")
	second.omits(t, "Installing", "@npm-install")
	if got := registry.Requests()[requests:]; len(got) > 0 {
		t.Errorf("a second project fetched %v", got)
	}
	run("ctr", "containers", "ls", "-q", "image=="+npmImage(t)+",id~=agentbox-install-").prints(t, "")
}

func TestAFailedInstallIsNotCachedAndAnUpdateIs(t *testing.T) {
	slow(t)
	packages, good := t.TempDir(), t.TempDir()
	d := newDesk(t, fmt.Sprintf("default_image = %q\n[agents.mate]\npackage = '@lab/helper@*'\ncommand = ['helper']\ncheck = ['test ! -e /tmp/broken']", npmImage(t)))
	name := d.name()
	d.useNPM("http", packages)
	d.run("--name", name, "mate").fails(t, "cannot install @lab/helper", "404", "npm config set registry")
	packStandIn(t, packages, "0.9.0", "touch /tmp/broken")
	d.useNPM("http", packages)
	d.run("--name", name, "mate").fails(t, "helper exited with 1", "Run this again")
	run("ctr", "containers", "ls", "-q", "image=="+npmImage(t)).prints(t, "")

	packStandIn(t, good, "1.0.0", "true")
	d.useNPM("http", good)
	d.run("--name", name, "mate", "--", "echo kept > ~/history").prints(t, "helper 1.0.0")
	packStandIn(t, good, "1.1.0", "true")
	d.useNPM("http", good)
	d.run("--name", name, "mate", "--", "true").prints(t, "helper 1.0.0")
	d.run("--name", name, "--update", "mate", "--", "cat ~/history").prints(t, "helper 1.1.0\nkept")
}

func TestAnImageIsPulledOnceAndItsOwnAgentIsUsed(t *testing.T) {
	t.Parallel()
	host, unknown := newNames()
	registry, err := world.Registry(func(string, string) lab.Image {
		return lab.Image{Name: "pulled", Files: map[string]string{"/bin/codex": "#!/bin/sh\necho the image has \"$@\"\n"}}
	})
	check(t, err)
	site := serveSite(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasPrefix(r.URL.Path, "/v2/dev/"):
			registry.ServeHTTP(w, r)
		case strings.HasPrefix(r.URL.Path, "/v2/private/"):
			w.Header().Set("WWW-Authenticate", `Basic realm="lab"`)
			w.WriteHeader(http.StatusUnauthorized)
		default:
			http.NotFound(w, r)
		}
	}, host)
	d := newDesk(t, "agents.codex.secrets = []\nagents.gemini.secrets = []")
	name, image := d.name(), host+"/dev"

	for ref, fix := range map[string]string{
		host + "/none:1": "check its name and tag", host + "/private": "pull it with docker or nerdctl", unknown + "/dev": "way to the registry", "My Image": "is not the name of an image",
	} {
		d.run("--name", name, "--image", ref, "shell").fails(t, fix)
	}
	d.run("--name", name, "cluade").fails(t, `there is no agent "cluade"; did you mean "claude"?`)
	d.run("--name", name, "--image", image, "gemini").fails(t, "Pulling "+image+":latest", " MiB of ", "has no gemini, and no npm", "--image mcr.microsoft.com/")
	d.run("--name", name, "--image", image, "--update", "codex").fails(t, "codex is part of the image")
	run("ctr", "containers", "ls", "-q", "image=="+image+":latest").prints(t, "")
	run("ctr", "images", "ls", "-q", "name~="+host).prints(t, image+":latest")

	requests := len(site.Requests())
	d.run("--name", name, "--image", image, "codex", "--", "exec").prints(t, "the image has --dangerously-bypass-approvals-and-sandbox exec")
	if got := site.Requests()[requests:]; len(got) > 0 {
		t.Errorf("a second run fetched %v", got)
	}
}

func (d docker) testRunUsesItsImages(t *testing.T) {
	user, image := newDesk(t, ""), unique()
	user.env = slices.DeleteFunc(slices.Clone(d), func(word string) bool { return !strings.HasPrefix(word, "DOCKER_HOST=") })
	for _, version := range []string{"first", "rebuilt"} {
		archive := t.TempDir() + "/image.tar"
		check(t, world.WriteImage(lab.Image{Name: image + ":latest", Files: map[string]string{"/version": version}}, archive))
		d.run("load", "--input", archive).ok(t)
		user.run("--rm", "--image", image, "--", "cat", "/version").tells(t, "Copying docker.io/library/"+image+":latest from Docker").prints(t, version)
	}
	again := user.run("--rm", "--image", image, "--", "cat", "/version")
	again.prints(t, "rebuilt")
	again.omits(t, "Copying")
}

func TestAKeyIsAskedForOnceAndStaysOnTheHost(t *testing.T) {
	t.Parallel()
	const token, apiKey = "sk-ant-oat01-made-up", "sk-ant-api03-made-up"
	d := newDesk(t, fmt.Sprintf(`default_image = %q
		agents.claude = {package = "", command = ["sh", "-c", "echo key=$ANTHROPIC_API_KEY token=$CLAUDE_CODE_OAUTH_TOKEN; ! grep -rs made-up ~ /proc/self/environ"]}
		agents.signs-in = {command = ["sh", "-c", "echo key=$OPENAI_API_KEY."], secrets = "openai"}`, lab.Busybox))
	name, secrets := d.name(), filepath.Dir(d.config)+"/secrets/"
	prompt := func(agent, keys string) *terminal {
		term := openTerminal(t, d.command("run", "--name", name, agent)...)
		term.expect("Key: ")
		term.send(keys)
		return term
	}

	d.run("--name", name, "claude").fails(t, "claude has no key", "agentbox secret set anthropic", "agentbox secret set claude-code")
	for _, keys := range []string{"\x04", "export KEY=" + apiKey + "\n"} {
		term := prompt("claude", keys)
		term.expect(" stored")
		term.expectExit(1)
	}
	run(d.command("secret", "ls", "--json")...).prints(t, "[]")

	term := prompt("claude", " "+token+" \r")
	if seen := term.expect("key= token=sk-ant-oat01-agentbox"); strings.Contains(seen, token) || !strings.Contains(seen, "Stored as the secret claude-code") {
		t.Errorf("the screen shows %q", seen)
	}
	term.expectExit(0)
	run("sh", "-c", "stat -c %a $0; cat $0", secrets+"claude-code").prints(t, "600\n"+token)

	execute(strings.NewReader(apiKey), d.command("secret", "set", "anthropic")...).ok(t)
	d.run("--name", name, "claude").says(t, "key= token=sk-ant-oat01-agentbox")
	chosen := d.run("--name", name, "--secret", "anthropic", "claude")
	chosen.says(t, "key=sk-ant-api03-agentbox")
	chosen.omits(t, "sk-ant-oat01")

	term = prompt("signs-in", "\n")
	term.expect("key=.")
	term.expectExit(0)
	d.run("--name", name, "signs-in").tells(t, "keeps its own login in the sandbox").prints(t, "key=.")
}
