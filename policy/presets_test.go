package policy

import "testing"

func TestBuiltInsAllowWhatTheirToolsCall(t *testing.T) {
	expect(t, mustPolicy(t, "egress.allow=@github"), []string{"lfs.github.com"}, []string{"gist.github.com"})
	expect(t, mustPolicy(t, "profile=claude"), []string{"mcp-proxy.anthropic.com"}, []string{"other.anthropic.com"})
}

func TestMirrorsAddToAPresetAndOnlyTheyMayBePrivate(t *testing.T) {
	defaults := File{BuiltIn, []byte("presets.npm.rules = 'default.test'")}
	detected := File{"detected.toml", []byte("presets.npm.mirrors = ['mirror.test', '10.0.0.9:4873']")}
	with := func(config string) *Policy {
		t.Helper()
		cfg, err := ParseConfig("config.toml", []byte(config), defaults, detected)
		if err != nil {
			t.Fatal(err)
		}
		p, err := New(cfg, annotate("egress.allow=@npm"))
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	expect(t, with(""), []string{"default.test", "mirror.test", "mirror.test at 10.0.0.1", "10.0.0.9:4873"}, []string{"default.test at 10.0.0.1"})
	expect(t, with("presets.npm.mirrors = 'more.test'"), []string{"default.test", "mirror.test at 10.0.0.1", "more.test at 10.0.0.1"}, nil)
	expect(t, with("presets.npm.rules = 'own.test'"), []string{"own.test"}, []string{"default.test", "mirror.test"})

	for text, want := range map[string]string{
		"presets.npm.rules = []\npresets.npm.mirrors = []":           "rules is missing",
		"presets.npm.mirrors = 'a.test'\npresets.npm.private = true": "private applies to rules",
		"presets.npm.mirrors = '@go'":                                "cannot include another",
	} {
		_, err := ParseConfig("config.toml", []byte(text), defaults)
		wantError(t, err, want)
	}
}

func TestTheEmptyProfileShedsOnlyTheDefaultOnesGrants(t *testing.T) {
	const config = "default_profile = 'team'\nprofiles.team.egress = {allow = 'a.test', deny = 'b.test'}\nlimits.profiles = []\n"
	for more, usable := range map[string]bool{"": true, "limits.annotations = false": false} {
		cfg, err := ParseConfig("config.toml", []byte(config+more))
		if err != nil {
			t.Fatal(err)
		}
		p, err := New(cfg, Sandbox{Annotations: map[string]string{AnnotationPrefix + keyProfile: NoProfile}})
		if (err == nil) != usable || usable && (len(p.Summary().Allow) != 0 || len(p.Summary().Deny) != 1 || len(p.Warnings()) != 0) {
			t.Errorf("with %q: %+v, %v", more, p, err)
		}
	}
}
