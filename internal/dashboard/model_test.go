package dashboard

import (
	"strings"
	"testing"
	"time"
)

// viewOf has an item for each letter, whose action returns that.
func viewOf(ids string) update {
	var s Section
	for id := range strings.SplitSeq(ids, "") {
		s.Items = append(s.Items, Item{ID: id, Actions: []Action{{Label: "allow", Do: func() (string, error) { return id, nil }}}})
	}
	return update{view: View{Sections: []Section{s}}}
}

func TestAKeyActsOnlyOnTheItemThatItWasMeantFor(t *testing.T) {
	var m model
	now := time.Unix(1, 0)
	press := func(want string) {
		t.Helper()
		got := ""
		if a, ok := m.choose("a", now); ok {
			got, _ = a.Do()
		}
		if got != want {
			t.Fatalf("the key acted on %q, want %q", got, want)
		}
	}
	finish := func(ids string) {
		u := viewOf(ids)
		u.outcome = new("done")
		m.show(u, now)
	}
	press("")
	m.show(viewOf("abc"), now)
	press("a")
	press("") // The first is still under way.
	finish("bc")
	press("") // It bounced.
	now = now.Add(settleAfterAction)

	// The guest withdraws a request, or puts another before it, as the key comes down.
	for _, ids := range []string{"c", "xc"} {
		m.show(viewOf(ids), now)
		now = now.Add(settleTime - time.Millisecond)
		press("")
	}

	// An item that the user has chosen stays chosen.
	m.move(1)
	m.show(viewOf("yzxcd"), now)
	press("c")
	finish("yzxd")
	now = now.Add(settleAfterAction)
	press("d")
}
