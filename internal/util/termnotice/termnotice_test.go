package termnotice

import (
	"bytes"
	"strings"
	"testing"
)

const notice = saveTitle + "\x1b]2;wait\a\x1b]9;wait\a\a"

func TestANoticeNeverSplitsASequenceOrACharacter(t *testing.T) {
	for _, whole := range []string{"\x1b[38;5;12m", "\x1b]0;title\a", "\x1b]8;;url\x1b\\", "\x1bPq\a#0\x1b\\", "\x1b(B", "\x1b7", "é", "→", "🙂"} {
		for cut := 1; cut < len(whole); cut++ {
			var out strings.Builder
			w := NewWriter(&out)
			_, _ = w.Write([]byte("a" + whole[:cut]))
			w.Show("wait", true)
			_, _ = w.Write([]byte(whole[cut:] + "b"))
			w.Show("", false)
			if want := "a" + whole + notice + "b" + restoreTitle; out.String() != want {
				t.Errorf("got %q, want %q", out.String(), want)
			}
		}
	}
}

func TestTheNoticeStaysText(t *testing.T) {
	var out strings.Builder
	NewWriter(&out).Show("a\a\x1b[2J\u009c;b", false)
	if want := saveTitle + "\x1b]2;a  [2J  b\a"; out.String() != want {
		t.Errorf("got %q, want %q", out.String(), want)
	}
}

func FuzzWriter(f *testing.F) {
	f.Add([]byte("a\x1b[1"), []byte("mb\xf0\x9f"))
	f.Fuzz(func(t *testing.T, before, after []byte) {
		all := string(before) + string(after)
		if strings.Contains(all, "wait") {
			return
		}
		var out bytes.Buffer
		w := NewWriter(&out)
		_, _ = w.Write(before)
		w.Show("wait", true)
		if n, err := w.Write(after); n != len(after) || err != nil {
			t.Errorf("wrote %d of %d bytes: %v", n, len(after), err)
		}
		if got := strings.Replace(out.String(), notice, "", 1); got != all {
			t.Errorf("the output %q became %q", all, got)
		}
	})
}
