package policy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
)

// FuzzParseRules checks that the canonical spelling of a rule means that rule.
func FuzzParseRules(f *testing.F) {
	for _, seed := range []string{
		"ok.test, *.ok.test:22;**.Bücher.test.:8000-8099", "** **:* GET.", "https://ok.test:8443/", "203.0.113.0/24:443",
		"GET|head ok.test/a/*/**, udp://ok.test:123 https://203.0.113.7/24 203.0.113.7/32/24",
		"[2001:db8::1]:443 2001:db8::/32 [2001:db8::]/32:1 [::ffff:203.0.113.0/120]",
	} {
		f.Add(seed)
	}
	from := source{cfg: &Config{}}
	f.Fuzz(func(t *testing.T, text string) {
		for _, list := range []listKind{publicList, privateList, denyList} {
			rules, _ := list.parse(from, text)
			for _, r := range rules {
				again, err := list.parse(from, r.text)
				if err != nil || len(again) != 1 || !reflect.DeepEqual(again[0], r) {
					t.Errorf("%q, from %q, does not parse back: %v", r.text, text, err)
				}
			}
		}
	})
}

// model is a rule, or a request, simple enough to be judged by eye.
type model struct {
	wildcard    string
	labels      []string
	prefix      netip.Prefix
	first, last uint16
}

func randomModel(rng *rand.Rand) model {
	m := model{first: uint16(1 + rng.IntN(4))}
	m.last = m.first + uint16(rng.IntN(3))
	if rng.IntN(3) == 0 {
		m.prefix = netip.PrefixFrom(netip.AddrFrom4([4]byte{203, 0, 113, byte(rng.IntN(16))}), 28+rng.IntN(5)).Masked()
		return m
	}
	m.wildcard = []string{"", "*.", "**."}[rng.IntN(3)]
	for range 1 + rng.IntN(3) {
		m.labels = append(m.labels, []string{"a", "b", "ab"}[rng.IntN(3)])
	}
	return m
}

func (m model) String() string {
	if m.prefix.IsValid() {
		return fmt.Sprintf("%s:%d-%d", m.prefix, m.first, m.last)
	}
	return fmt.Sprintf("%s%s.test:%d-%d", m.wildcard, strings.Join(m.labels, "."), m.first, m.last)
}

func (m model) covers(r model) bool {
	if r.first < m.first || r.first > m.last {
		return false
	}
	if m.prefix.IsValid() {
		return m.prefix.Contains(r.prefix.Addr())
	}
	extra := len(r.labels) - len(m.labels)
	return map[string]bool{"": extra == 0, "*.": extra == 1, "**.": extra >= 1}[m.wildcard] && slices.Equal(r.labels[extra:], m.labels)
}

func TestDecideAgreesWithALinearScanInAnyOrder(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	some := func(n int) []model {
		models := make([]model, rng.IntN(n))
		for i := range models {
			models[i] = randomModel(rng)
		}
		return models
	}
	spell := func(models []model) string {
		rng.Shuffle(len(models), func(i, j int) { models[i], models[j] = models[j], models[i] })
		return strings.Trim(fmt.Sprint(models), "[]")
	}
	for range 300 {
		allow, deny := some(20), some(5)
		p := mustPolicy(t, "egress.allow="+spell(allow), "egress.deny="+spell(deny))
		shuffled := mustPolicy(t, "egress.allow="+strings.ToUpper(spell(allow)), "egress.deny="+spell(deny))
		for _, m := range some(50) {
			r := Request{Addr: m.prefix.Addr(), Port: m.first}
			if m.labels != nil {
				r.Name = Name{strings.Join(m.labels, ".") + ".test"}
			}
			covers := func(rule model) bool { return rule.covers(m) }
			want := slices.ContainsFunc(allow, covers) && !slices.ContainsFunc(deny, covers)
			if got := p.Decide(r); got.Permits() != want || got != shuffled.Decide(r) {
				t.Fatalf("allow %v, deny %v, %v: got %v and %v, want %v", allow, deny, r, got, shuffled.Decide(r), want)
			}
		}
	}
}
