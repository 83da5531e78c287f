package policy

import (
	"strings"
	"testing"
)

func TestBadAnnotations(t *testing.T) {
	for pair, want := range map[string]string{
		"egress.alow=a.test":                  `did you mean "io.agentbox.egress.allow"?`,
		"egress.allow_private=db":             `did you mean "io.agentbox.egress.allow-private"?`,
		"egress.allow.extra=a.test":           "unknown annotation",
		"zzzzzzzzzzzz=1":                      "the choices are",
		"egress.allow=ok.test,*.com":          `rule "*.com": anyone can register`,
		"egress.allow=**.co.uk":               "anyone can register",
		"egress.allow=*":                      `write "**"`,
		"egress.allow=a*.test":                "whole first label",
		"egress.allow=.ok.test":               `"**.ok.test"`,
		"egress.allow=ok.test:0":              "not a port",
		"egress.allow=ok.test:":               "not a port",
		"egress.allow=ok.test:65536":          "not a port",
		"egress.allow=ok.test:90-80":          "write 80-90",
		"egress.allow=ok..test":               "two in a row",
		"egress.allow=127.1":                  "four decimal numbers",
		"egress.allow=203.0.113.256":          "four decimal numbers",
		"egress.allow=203.0.113.7/24":         `"203.0.113.0/24"`,
		"egress.allow=203.0.113.0/33":         "from 0 to 32",
		"egress.allow=10.0.0.0/8:443":         "egress.allow-private",
		"egress.allow=ftp://ok.test":          "scheme",
		"egress.allow=GET":                    "method",
		"egress.allow=git@ok.test":            "user",
		"egress.allow-private=169.254.0.0/16": "metadata",
		"vm.cpus=0":                           "from 1 to 64",
		"vm.cpus=1.5":                         "whole number",
		"vm.memory=4":                         "add a unit",
		"vm.memory=64m":                       "minimum of 128Mi",
		"vm.memory=lots":                      "not a size",
		"vm.disk=99999999999999999999g":       "maximum",
	} {
		key, _, _ := strings.Cut(pair, "=")
		_, err := New(mustConfig(t, ""), annotate(pair))
		wantError(t, err, AnnotationPrefix+key, want)
	}
}

func TestAnnotationsAreBounded(t *testing.T) {
	_, err := New(mustConfig(t, ""), annotate("egress.allow="+strings.Repeat("a,", maxRules+1)))
	wantError(t, err, "limit is 20000")
	_, err = New(mustConfig(t, ""), annotate("egress.allow="+strings.Repeat(" ", 1<<20+1)))
	wantError(t, err, "limit is 1Mi")
	_, err = New(mustConfig(t, ""), annotate("mounts.hide="+strings.Repeat("a,", maxPaths+1)))
	wantError(t, err, "limit is 1000")
}

func TestKeysMatchExactly(t *testing.T) {
	_, err := New(mustConfig(t, ""), Sandbox{Annotations: map[string]string{"IO.Agentbox.Egress.Deny": "no.test"}})
	wantError(t, err, `did you mean "io.agentbox.egress.deny"?`)

	p, err := New(mustConfig(t, ""), Sandbox{Annotations: map[string]string{"x/nerdctl/io.agentbox.egress.allow": "**"}})
	if err != nil {
		t.Fatal(err)
	}
	expect(t, p, nil, []string{"no.test"})
}

func TestListsAsPeopleTypeThem(t *testing.T) {
	p := mustPolicy(t, "egress.allow=\ufeff\"a.test\", 'B.test';\r\n\t“c.test”,,\u00a0d.test.\r\n")
	expect(t, p, []string{"a.test", "b.test", "c.test", "d.test"}, []string{"e.test"})
}

func TestVM(t *testing.T) {
	if got := mustPolicy(t).VM(); got != (VMRequest{}) {
		t.Errorf("with no annotation: %+v", got)
	}
	if got, want := mustPolicy(t, "vm.cpus= 4 ", "vm.disk=1t").VM(), (VMRequest{CPUs: 4, Disk: tib}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for text, want := range map[string]string{"8Gi": "8Gi", "8g": "8Gi", "8 GB": "8Gi", "512m": "512Mi", "1.5GiB": "1536Mi", "268435456": "256Mi"} {
		if got := mustPolicy(t, "vm.memory="+text).VM().Memory.String(); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestWhichAnnotationsTakeOneValue(t *testing.T) {
	for key, want := range map[string]bool{
		"egress.mode": true, "secrets.exclusive": true, "vm.memory": true, "from": true, "workspace": true,
		"egress.allow": false, "ingress": false, "profile": false, "git.push": false, "mounts.cache": false, "unknown": false,
	} {
		if got := IsSingleValued(AnnotationPrefix + key); got != want {
			t.Errorf("%s: got %t", key, got)
		}
	}
}
