package policy

import (
	"slices"
	"testing"
)

func TestGroupingByHostFindsWhatAFullSearchWould(t *testing.T) {
	rules, err := denyList.parse(source{cfg: mustConfig(t, "")}, `** a.test a.test:22 *.a.test **.a.test b.a.test *.b.a.test **.b.a.test c.b.a.test ba.test db
		0.0.0.0/0 10.0.0.0/8 10.1.0.0/16 10.1.2.3 11.0.0.1 [::/0] [2001:db8::/32] [2001:db8::1]`)
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range rules {
		got, want := texts(groupByHost(rules).covering(r.host)), texts(without(rules, func(other *rule) bool { return !other.host.covers(r.host) }))
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			t.Errorf("%s is covered by %q, want %q", r.text, got, want)
		}
	}
}
