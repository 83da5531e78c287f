package policy

import (
	"strings"
	"testing"
)

// maxError bounds a refusal, however long its input.
const maxError = 2000

func FuzzNoAnnotationGetsPastTheLimits(f *testing.F) {
	for key, value := range map[string]string{
		"egress.allow": "GET|HEAD ok.test/a/**; **", "egress.allow-private": "10.0.0.0/8:*", "setup.allow": "'*.test'\r\n", "egress.mode": "audit",
		"profile": "claude", "ttl": "106752d", "vm.memory": "8589934592Gi", "workspace": "raw", "mounts.hide": "[a-\n", "ingress": "0-65536", "\x1b": "",
	} {
		f.Add(key, value)
	}
	cfg := mustConfig(f, "[limits]\negress = ['ok.test']\negress_private = []\nworkspace = ['review', 'direct']\nmax_ttl = '1h'\nmax_memory = '4Gi'")
	f.Fuzz(func(t *testing.T, key, value string) {
		p, err := New(cfg, Sandbox{Annotations: map[string]string{AnnotationPrefix + key: value}})
		if err != nil {
			if text := err.Error(); len(text) > maxError || strings.Contains(text, "\x1b") {
				t.Errorf("the error is %q", text)
			}
			return
		}
		expect(t, p, nil, []string{"no.test:443 at 203.0.113.7", "203.0.113.7:443", "ok.test:22", "ok.test:443 at 10.0.0.1", "169.254.169.254:80", "lookup no.test"})
		if ttl := p.TTL(); ttl <= 0 || ttl.Hours() > 1 || p.VM().Memory < 0 || p.VM().Memory > 4<<30 {
			t.Errorf("the ttl is %v, and the memory %v", ttl, p.VM().Memory)
		}
	})
}

func FuzzAConfigurationIsReadOrRefusedByLine(f *testing.F) {
	for _, seed := range []string{
		"default_profile = 'a'\n[profiles.a]\negress.allow = ['@p']\n[presets.p]\nrules = ['ok.test']",
		"[secrets.s]\nfile = '/f'\nhosts = ['ok.test']\nenv = 'A'\n[limits]\nmax_held = 1",
		"vm = {cpus = -1, \"\\u001b\" = [[]]}", "[[limits]]\n[limits.egress]", "\ufeff[presets.a]\r\nrules = ['@a']",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		cfg, err := ParseConfig("config.toml", text)
		if err != nil {
			if text := err.Error(); len(text) > maxError || !strings.Contains(text, "config.toml") {
				t.Errorf("the error is %q", text)
			}
		} else if p, err := New(cfg, Sandbox{}); err == nil && !strings.Contains(string(text), "default_profile") {
			expect(t, p, nil, []string{"ok.test:443", "203.0.113.7:443", "lookup ok.test"})
		}
	})
}

func FuzzAGlobCoversAllBeneathWhatItCovers(f *testing.F) {
	for glob, path := range map[string]string{"**/*.pem": "a/B.PEM", "/a/**/b/": "a/b", "[!x]?\\*": "ab*", "a/**": "a/b", "\u212a": "k\u200d"} {
		f.Add(glob, path)
	}
	f.Fuzz(func(t *testing.T, text, path string) {
		glob, err := ParseGlob(text)
		if err != nil {
			return
		}
		names := strings.Split(FoldName(path), "/")
		asFile, _ := glob.Match(names, false)
		asDir, _ := glob.Match(names, true)
		if beneath, _ := glob.Match(append(names, "more"), false); asFile && !asDir || asDir && !beneath {
			t.Errorf("that it covers the file is %v, the directory %v, and what is in that %v", asFile, asDir, beneath)
		}
	})
}
