package policy

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestDecide(t *testing.T) {
	for _, c := range []struct{ annotations, allowed, denied []string }{
		{nil, nil, []string{"ok.test", "203.0.113.7:80", "lookup ok.test"}},
		{[]string{"egress.allow= ,\r\n"}, nil, []string{"ok.test"}},
		{
			[]string{"egress.allow=ok.test"},
			[]string{"ok.test:80", "OK.test.", "https://ok.test/a?b", "ok.test at 203.0.113.7", "lookup ok.test"},
			[]string{"ok.test:9999", "udp://ok.test:443", "a.ok.test", "no.test", "203.0.113.7", "lookup x.ok.test", "ok.test at 10.0.0.1"},
		},
		{
			[]string{"egress.allow=*.ok.test"},
			[]string{"A.OK.test.", "lookup a.ok.test"},
			[]string{"ok.test", "badok.test", "ok.test.no.test", "a.b.ok.test"},
		},
		{[]string{"egress.allow=**.ok.test"}, []string{"a.ok.test", "a.b.c.ok.test"}, []string{"ok.test", "a.badok.test"}},
		{
			[]string{"egress.allow=a.test:22 b.test:8000-8099;c.test:* https://d.test/"},
			[]string{"a.test:22", "b.test:8000", "b.test:8099", "c.test:65535", "d.test:443", "lookup a.test"},
			[]string{"a.test:443", "b.test:7999", "b.test:8100", "d.test:80"},
		},
		{[]string{"egress.allow=Bücher.test"}, []string{"xn--bcher-kva.test", "BÜCHER。test"}, []string{"bucher.test"}},
		{
			[]string{"egress.allow=203.0.113.0/24:443,[2001:db8::1]:22,[2001:db8:1::]/48"},
			[]string{"203.0.113.9", "[::ffff:203.0.113.9]", "[64:ff9b::cb00:7109]", "[2001:db8::1]:22", "[2001:db8:1::5]:80"},
			[]string{"203.0.114.9", "203.0.113.9:80", "[2001:db8::2]:22", "lookup ok.test", "[2002:cb00:7109::1]"},
		},
		{
			[]string{"egress.allow=**"},
			[]string{"any.test", "203.0.113.7:80", "lookup any.test"},
			[]string{"any.test:22", "10.0.0.1", "100.64.0.1", "[fd00::1]", "any.test at 192.168.1.1", "localhost"},
		},
		{
			[]string{"egress.allow-private=db:5432,10.0.0.0/8:443"},
			[]string{"db:5432 at 172.17.0.2", "db:5432 at 203.0.113.7", "10.1.2.3", "lookup db"},
			[]string{"db:5433 at 172.17.0.2", "172.17.0.2:5432", "db:5432 at 127.0.0.1"},
		},
		{
			[]string{"egress.allow=**:*", "egress.deny=no.test,half.test:22,198.51.100.0/24"},
			[]string{"half.test:443", "lookup half.test", "a.no.test"},
			[]string{"no.test", "no.test:22", "lookup no.test", "half.test:22", "ok.test at 198.51.100.1", "ok.test at 2002:c633:6401::1"},
		},
	} {
		t.Run(strings.Join(c.annotations, " "), func(t *testing.T) {
			expect(t, mustPolicy(t, c.annotations...), c.allowed, c.denied)
		})
	}
}

func TestNoAnnotationReachesHostOnlyAddresses(t *testing.T) {
	p := mustPolicy(t, "egress.allow=**:*", "egress.allow-private=**:*,0.0.0.0/0:*,[::/0]:*,ok.test")
	for _, addr := range []string{
		"127.0.0.1", "127.8.8.8", "0.0.0.0", "169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192",
		"224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1", "fe80::1%eth0", "fd00:ec2::254", "ff02::1",
		"::ffff:169.254.169.254", "::169.254.169.254", "::ffff:0:169.254.169.254", "64:ff9b::169.254.169.254",
		"64:ff9b:1::169.254.169.254", "2002:a9fe:a9fe::1",
	} {
		if d := p.Decide(request(t, "ok.test:80 at "+addr)); d.Permits() || d.Fix != (Fix{}) {
			t.Errorf("%s: %+v", addr, d)
		}
	}
}

func TestNodeAddressesArePrivate(t *testing.T) {
	p := mustPolicy(t, "egress.allow=ok.test")
	node := []netip.Addr{netip.MustParseAddr("198.18.0.1"), netip.MustParseAddr("203.0.113.1")}
	for addr, want := range map[string]bool{"198.18.0.1": false, "64:ff9b::198.18.0.1": false, "198.18.0.2": true, "203.0.113.1": true} {
		r := request(t, "ok.test at "+addr)
		r.Node = node
		if d := p.Decide(r); d.Permits() != want {
			t.Errorf("%s: %s", addr, d)
		}
	}
}

func TestFixAllowsTheRequest(t *testing.T) {
	for target, want := range map[string]Fix{
		"no.test":             {keyAllow, "no.test"},
		"lookup no.test":      {keyAllow, "no.test"},
		"no.test:22":          {keyAllow, "no.test:22"},
		"[2001:db8::1]:22":    {keyAllow, "[2001:db8::1]:22"},
		"db:5432 at 10.0.0.2": {keyAllowPrivate, "db:5432"},
		"10.0.0.2:80":         {keyAllowPrivate, "10.0.0.2"},
	} {
		got := mustPolicy(t).Decide(request(t, target)).Fix
		if got != want {
			t.Errorf("%s: got %v, want %v", target, got, want)
		}
		expect(t, mustPolicy(t, got.Key+"="+got.Rule), []string{target}, nil)
	}
}

func TestIncompleteRequestsAreDenied(t *testing.T) {
	p := mustPolicy(t, "egress.allow=**:*")
	for _, r := range []Request{{}, {Port: 443}, {Protocol: DNS}, {Name: Name{"ok.test"}}, {Protocol: UDP, Name: Name{"ok.test"}, Port: 443}} {
		if p.Decide(r).Permits() {
			t.Errorf("%+v is allowed", r)
		}
	}
}

func BenchmarkDecide(b *testing.B) {
	for _, n := range []int{10, 10000} {
		var rules []string
		for i := range n / 5 {
			rules = append(rules, fmt.Sprintf("h%[1]d.test *.w%[1]d.test **.d%[1]d.test ports.test:%d 198.18.%d.%d", i, i+1000, i/256, i%256))
		}
		p := mustPolicy(b, "egress.allow="+strings.Join(rules, " "))
		for _, target := range []string{"a.b.d1.test at 203.0.113.7", "ports.test:1001", "no.test at 203.0.113.7"} {
			r := request(b, target)
			b.Run(fmt.Sprintf("rules=%d/%s", n, r.Name), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					p.Decide(r)
				}
			})
		}
	}
}

func TestAFixHoldsNothingThatAShellWouldRun(t *testing.T) {
	r := Request{Name: Name{"ok.test"}, Port: 443, Method: "PUT", Path: "/a$(b)&c|d>e<f!{g}"}
	fix := mustPolicy(t, "egress.allow=GET ok.test").Decide(r).Fix.Rule
	if want := "PUT ok.test/a%24%28b%29%26c%7Cd%3Ee%3Cf%21%7Bg%7D"; fix != want {
		t.Errorf("got %q, want %q", fix, want)
	}
	if d := mustPolicy(t, "egress.allow="+fix).Decide(r); !d.Permits() {
		t.Errorf("with the fix: %s", d)
	}
}

func TestARuleForTheDNSPortIsWarnedOf(t *testing.T) {
	got := mustPolicy(t, "egress.allow=udp://203.0.113.7:53,ok.test:*,ok.test:853", "egress.allow-private=10.0.0.2:53,localhost:53").Warnings()
	if len(got) != 2 || !strings.Contains(got[0], `"udp://203.0.113.7:53"`) || !strings.Contains(got[1], `"10.0.0.2:53"`) {
		t.Errorf("got %q", got)
	}
}
