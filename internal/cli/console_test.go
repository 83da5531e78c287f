package cli

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/urfave/cli/v2"
)

func TestOnlyTheKeysThatDetachAreTakenOut(t *testing.T) {
	for typed, want := range map[string]string{
		"ab\x10\x11cd": "ab|", "\x10a\x11": "\x10a\x11", "\x10\x10\x11": "\x10|", "a\x1b[112;5u\x1b[113;5u": "a|", "\x1b[A\x1b[112;5ub": "\x1b[A\x1b[112;5ub",
	} {
		got, err := io.ReadAll(&detachReader{Reader: strings.NewReader(typed)})
		if errors.Is(err, errLeft) {
			got = append(got, '|')
		}
		if string(got) != want {
			t.Errorf("%q gives %q, want %q", typed, got, want)
		}
	}
}

func FuzzDetachReader(f *testing.F) {
	f.Add([]byte("a\x10b\x10\x11c"))
	f.Fuzz(func(t *testing.T, typed []byte) {
		got, err := io.ReadAll(&detachReader{Reader: iotest.OneByteReader(bytes.NewReader(typed))})
		want, _, detaches := bytes.Cut(typed, []byte("\x10\x11"))
		if !detaches {
			want = bytes.TrimSuffix(want, []byte("\x10"))
		}
		if !bytes.Equal(got, want) || detaches != errors.Is(err, errLeft) {
			t.Errorf("%q gives %q, %v", typed, got, err)
		}
	})
}

func TestACommandKeepsItsOwnFlags(t *testing.T) {
	app := &cli.App{Commands: commands()}
	for line, want := range map[string]string{
		"run claude -d -- -p x":       "run -d -- claude -- -p x",
		"run --name run -- make -- x": "run --name run -- -- make -- x",
		"exec box -u root -- ls -u":   "exec -u root -- box -- ls -u",
		"exec box ls -w 1":            "exec -- box -- ls -w 1",
		"rm box -f":                   "rm -f box",
	} {
		if got := strings.Join(flagsFirst(app, strings.Fields("agentbox "+line))[1:], " "); got != want {
			t.Errorf("%q becomes %q, want %q", line, got, want)
		}
	}
}
