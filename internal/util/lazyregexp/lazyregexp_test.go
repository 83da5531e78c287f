package lazyregexp

import "testing"

func panics(f func()) (did bool) {
	defer func() { did = recover() != nil }()
	f()
	return false
}

func TestOnlyATestCompilesBeforeTheFirstUse(t *testing.T) {
	if !panics(func() { New("(") }) {
		t.Error("a test let a malformed expression pass")
	}
	inTest = false
	t.Cleanup(func() { inTest = true })
	malformed := New("(")
	if !panics(func() { malformed.MatchString("") }) {
		t.Error("a malformed expression gave an answer")
	}
	if got := New("a+").ReplaceAllString("baab", "-"); got != "b-b" {
		t.Errorf("got %q", got)
	}
}
