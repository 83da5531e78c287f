package audit

import (
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestCommandsLoseWhatLooksPrivate(t *testing.T) {
	for _, command := range [][]string{
		{"wget", "https://ok.test/a?k=HUSH"},
		{"wget", "ok.test?HUSH"},
		{"git", "clone", "https://me:HUSH@ok.test/repo"},
		{"git", "-c", "http.extraHeader=X-Mine: HUSH", "fetch"},
		{"/usr/bin/curl", "-H", "X-Mine: HUSH", "-sSd", "a HUSH", "-uHUSH", "-HX: HUSH", "--user", "a:HUSH"},
		{"curl", "--data-binary", "HUSH", "--header=X: HUSH"},
		{"tool", "--password", "HUSH", "--api-key=a HUSH"},
		{"env", "AWS_SECRET_ACCESS_KEY=a HUSH", "make"},
		{"http", "Authorization: Basic HUSH"},
		{"echo", "ghp_HUSHHUSHHUSHHUSHHUSH"},
		{"echo", `{"token": "HUSH"}`},
		{"sh", "-c", `TOKEN='a HUSH' make; curl -fsS -H "X-Mine: HUSH" -d '{"a": "HUSH"}' 'ok.test/?HUSH'; tool --token HUSH`},
	} {
		if got := (Record{Command: command}).redact().CommandLine(); strings.Contains(got, "HUSH") || !strings.HasPrefix(got, command[0]) {
			t.Errorf("%q became %s", command, got)
		}
	}
	if r := (Record{Path: "/a?HUSH", Error: `Get "https://ok.test/a?HUSH": EOF`}).redact(); strings.Contains(r.Path+r.Error, "HUSH") {
		t.Errorf("got %+v", r)
	}
}

func TestOrdinaryCommandsAreKept(t *testing.T) {
	for _, command := range [][]string{
		{"cut", "-d", ":", "-f1"}, {"curl", "-fsS", "https://ok.test/a"}, {"git", "push", "-u", "origin"},
		{"npm", "install", "--registry", "https://npm.test", "@scope/name"}, {"sh", "-c", "false; echo $?; ls -d /"},
	} {
		if r := (Record{Command: command}); r.redact().CommandLine() != r.CommandLine() {
			t.Errorf("%q became %s", command, r.redact().CommandLine())
		}
	}
}

func FuzzTextIsPrintableAndBounded(f *testing.F) {
	for _, seed := range []string{"é\x1b]0;x\a\u202e\u009b\xff\n", strings.Repeat("\x00", 5000), strings.Repeat("é", 5000), ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		r := Record{Kind: KindProcess, Reason: text, Command: []string{text, text, text}}.redact().printable()
		shown := r.Describe()
		if !utf8.ValidString(shown) || strings.ContainsFunc(shown, func(c rune) bool { return !strconv.IsPrint(c) }) {
			t.Errorf("got %q", shown)
		}
		if size := len(r.Reason) + len(strings.Join(r.Command, "")); size > 2*maxText+32 {
			t.Errorf("got %d bytes", size)
		}
		if again := r.printable().Describe(); again != shown {
			t.Errorf("%q became %q", shown, again)
		}
	})
}
