package audit

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"unicode"
)

func FuzzALogReadsTheSameInTwoPartsAndIsSafeToPrint(f *testing.F) {
	f.Add([]byte(`{"v":1,"kind":"exit","command":["\u001b[2J"],"error":"\u009b"}`+"\n"+`{"v":1,"ki`+"\n"+`{"v":1,"kind":"dns","host":"a\rb"}`+"\n"), uint(20))
	f.Add([]byte(`{"v":1,"kind":"\u001b","verdict":"\u001b","source":"\u001b","outcome":"\u001b","phase":"\u001b"}`+"\n"+`{"v":2}`+"\n"), uint(0))
	f.Fuzz(func(t *testing.T, log []byte, cut uint) {
		describe := func(r *Reader) (lines []string) {
			for record := range r.Records() {
				lines = append(lines, string(record.Kind)+" "+string(record.Verdict)+" "+record.Describe())
			}
			return lines
		}
		cut %= uint(len(log) + 1)
		growing := bytes.NewBuffer(slices.Clone(log[:cut]))
		follower := NewReader(growing)
		followed := describe(follower)
		growing.Write(log[cut:])
		followed = append(followed, describe(follower)...)
		if whole := describe(NewReader(bytes.NewReader(log))); !slices.Equal(followed, whole) || strings.ContainsFunc(strings.Join(whole, ""), unicode.IsControl) {
			t.Errorf("followed, it has %q; read whole, %q", followed, whole)
		}
	})
}
