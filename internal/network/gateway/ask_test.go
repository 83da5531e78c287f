package gateway

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/policy"
)

const askMode = "egress.mode=ask"

// person answers a lab's questions, through the shim's real queue.
type person struct {
	*ask.Queue
	l *lab
}

func newPerson(l *lab) person {
	q := ask.NewQueue(ask.Config{Policy: l.Policy(), Enforce: l.SetPolicy, Log: func(audit.Record) {}, Notify: func(ask.Pending) {}})
	set(l, &l.asker, q.Ask)
	return person{q, l}
}

// sees waits until exactly these questions are open, each written as "REQUEST xCOUNT".
func (p person) sees(want ...string) []ask.Pending {
	p.l.t.Helper()
	var (
		all []ask.Pending
		got []string
	)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	poll(ctx, func() bool {
		all, got = p.List(), nil
		for _, q := range all {
			got = append(got, fmt.Sprintf("%s x%d", q.Request, q.Count))
		}
		return slices.Equal(got, want)
	})
	if !slices.Equal(got, want) {
		p.l.t.Fatalf("%q wait, want %q; events: %v", got, want, locked(p.l, &p.l.events))
	}
	return all
}

func (p person) apply(c policy.Change) error {
	next, err := p.l.Policy().Apply(c)
	if err == nil {
		p.SetPolicy(next)
	}
	return err
}

// answers runs what the guest does, and answers the one question that it must raise.
func (p person) answers(request string, answer ask.Answer, guest func()) {
	p.l.t.Helper()
	var doing sync.WaitGroup
	doing.Go(guest)
	defer doing.Wait()
	if err := p.Answer(p.sees(request + " x1")[0].ID, answer, p.apply); err != nil {
		p.l.t.Error(err)
	}
}

func (l *lab) wantNoQueries() {
	l.t.Helper()
	if queried := locked(l, &l.queried); len(queried) > 0 {
		l.t.Errorf("the nameserver was asked about %q", queried)
	}
}

func TestAConnectionWaitsAndNothingLeavesMeanwhile(t *testing.T) {
	for name, config := range map[string]string{"plain": "", "limits": "limits.egress = ['**.ok.test:*', 'ok.test:*']"} {
		t.Run(name, func(t *testing.T) {
			l := newLabWith(t, Config{Policy: newPolicy(config, askMode)})
			p, connections := newPerson(l), l.serve(serverIP+":22", answerAtEOF)
			standIn := l.query("ok.test", dns.TypeA).Answer[0].(*dns.A).A.String() + ":22"

			var three sync.WaitGroup
			for range 3 {
				three.Go(func() { l.wantReachable(standIn) })
			}
			waiting := p.sees("ok.test:22 x3")[0]
			l.wantNoQueries()
			if connections.Load() != 0 {
				t.Error("the server was dialled before the answer")
			}
			if err := p.Answer(waiting.ID, ask.Once, nil); err != nil {
				t.Fatal(err)
			}
			three.Wait()
			l.wantEvent("allow connect ok.test:22 at "+serverIP, "a person allowed it once")

			p.answers("ok.test:22", ask.No, func() { l.wantRefused("ok.test:22") })
			l.wantEvent("deny connect ok.test:22", "a person said no", "egress.allow=ok.test:22")
			p.answers("ok.test:22", ask.Always, func() { l.wantReachable("ok.test:22") })
			l.wantReachable("ok.test:22")
			l.wantReachable(standIn) // Some clients keep an address for good.
			p.answers("ok.test:23", ask.Once, func() { l.wantRefused("ok.test:23") })
			if connections.Load() != 6 {
				t.Errorf("the server had %d connections, want 6", connections.Load())
			}
		})
	}
}

func TestWhatIsNeverAskedAbout(t *testing.T) {
	l := newLabWith(t, Config{Policy: newPolicy("limits.egress = ['**.test:22', '203.0.113.8:22', 'udp://ok.test:123']", askMode, "egress.deny=no.test")})
	set(l, &l.asker, func(_ context.Context, q policy.Question) (bool, error) {
		t.Errorf("asked about %s", q)
		return true, nil
	})
	for _, target := range []string{"no.test:22", "ok.test:23", "beyond.example:22", serverIP + ":22", privateIP + ":22", "db:22", "db.corp.test:22"} {
		l.wantRefused(target)
	}
	l.wantNoQueries()
}

func TestAnAnswerDoesNotReachAPrivateAddress(t *testing.T) {
	l := newLab(t, askMode)
	l.setZone("inside.test.", "A "+privateIP)
	p, connections := newPerson(l), l.serve(privateIP+":22", answerAtEOF)
	p.answers("inside.test:22", ask.Once, func() { l.wantRefused("inside.test:22") })
	l.wantEvent("deny connect inside.test:22", "the address is private")
	p.answers("missing.test:22", ask.Once, func() { l.wantRefused("missing.test:22") })
	l.wantEvent("deny connect missing.test:22", "no address was found")
	if connections.Load() != 0 {
		t.Error("the private server was reached")
	}
}

func TestSilenceIsADenial(t *testing.T) {
	l := newLab(t, askMode, "egress.ask-timeout=50ms")
	p := newPerson(l)
	l.wantRefused("ok.test:22")
	expect(t, l.client(), "GET http://ok.test/", "403 Forbidden agentbox denied GET ok.test:80/: no rule allows it, and nobody answered within 50ms")
	expect(t, l.client(), "GET https://ok.test/", "access denied")
	p.sees()
	l.wantNoQueries()
}

func TestAWaitMayOutlastTheGuestsPatienceWithAHandshake(t *testing.T) {
	l := newLabWith(t, Config{Policy: newPolicy("", askMode), handshakeDelay: time.Millisecond})
	p := newPerson(l)
	l.serve(serverIP+":22", answerAtEOF)
	for answer, want := range map[ask.Answer]string{ask.Once: "got hello", ask.No: ""} {
		conn := must(l.connect("ok.test:22"))
		p.answers("ok.test:22", answer, func() {
			if got, err := talk(conn, "hello"); got != want || (err == nil) != (want != "") {
				t.Errorf("after %s: got %q, %v", answer, got, err)
			}
		})
	}
}

func TestWebRequestsWait(t *testing.T) {
	l := newTLSLab(t, "", askMode, "egress.allow=GET a.ok.test/pub/**", "secrets=key")
	p := newPerson(l.lab)
	echo := func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s %s%s %s %s", r.Method, r.Host, r.URL.Path, r.Header.Get("Authorization"), must(io.ReadAll(r.Body)))
	}
	l.serveWeb(serverIP+":80", echo)
	l.serveTLS(serverIP+":443", l.public, true, echo)

	// An answer about a host holds for the connection, and for no other host on it.
	plain := l.client()
	p.answers("no.test:80", ask.Once, func() { expect(t, plain, "GET http://no.test/a", "200 OK GET no.test/a") })
	expect(t, plain, "PUT http://no.test/b", "200 OK PUT no.test/b")
	expect(t, plain, "GET http://no.test/c", "403 Forbidden", "Host", "other.test")
	p.answers("no.test:443", ask.Once, func() { expect(t, l.trusting(l.public, true), "GET https://no.test/", "200 OK") })
	p.answers("ok.test:443", ask.Once, func() {
		expect(t, l.trusting(l.cfg.CA, true), "GET https://ok.test/", "Bearer hunter2", "Authorization", "Bearer "+l.placeholder())
	})

	// An answer about a request holds for that alone.
	for _, http2 := range []bool{false, true} {
		client := l.trusting(l.cfg.CA, http2)
		p.answers("POST a.ok.test:443/up", ask.Once, func() {
			response, err := client.Post("https://a.ok.test/up", "", strings.NewReader(strings.Repeat("x", 4<<20)))
			if err != nil {
				t.Error(err)
				return
			}
			defer response.Body.Close()
			if body := must(io.ReadAll(response.Body)); len(body) < 4<<20 {
				t.Errorf("got %.200q", body)
			}
		})
		p.answers("POST a.ok.test:443/up", ask.No, func() { expect(t, client, "POST https://a.ok.test/up", "a person said no") })
		p.answers("POST a.ok.test:443/up", ask.Once, func() {
			expect(t, client, "POST https://a.ok.test/up", "a header overrides", "X-Http-Method-Override", "DELETE")
		})
	}
	client := l.trusting(l.cfg.CA, true)
	p.answers("POST a.ok.test:443/up", ask.Always, func() { expect(t, client, "POST https://a.ok.test/up", "200 OK") })
	expect(t, client, "POST https://a.ok.test/up", "200 OK")
	p.answers("POST a.ok.test:443/other", ask.No, func() { expect(t, client, "POST https://a.ok.test/other", "403") })
}

func TestAClientThatGivesUpTakesItsQuestionAway(t *testing.T) {
	l := newTLSLab(t, "", askMode, "egress.allow=GET ok.test/pub")
	p := newPerson(l.lab)
	var arrived atomic.Int64
	count := func(http.ResponseWriter, *http.Request) { arrived.Add(1) }
	l.serveWeb(serverIP+":80", count)
	l.serveTLS(serverIP+":443", l.public, true, count)

	for _, c := range []struct {
		client        *http.Client
		url, question string
	}{
		{l.client(), "http://ok.test/up", "POST ok.test:80/up"},
		{l.trusting(l.cfg.CA, false), "https://ok.test/up", "POST ok.test:443/up"},
		{l.trusting(l.cfg.CA, true), "https://ok.test/up", "POST ok.test:443/up"},
	} {
		ctx, giveUp := context.WithCancel(t.Context())
		var asking sync.WaitGroup
		asking.Go(func() {
			if response, err := c.client.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, c.url, strings.NewReader("once")))); err == nil {
				response.Body.Close()
				t.Error("a request that was given up had a response")
			}
		})
		p.sees(c.question + " x1")
		giveUp()
		asking.Wait()
		p.sees()
	}
	l.awaitEvent("deny http POST ok.test:80/up", "its client gave up")

	// One that has only finished sending still waits, and gets its response whole.
	conn := must(l.connect("ok.test:80"))
	_, _ = io.WriteString(conn, "PUT /up HTTP/1.0\r\nHost: ok.test\r\n\r\n")
	closeWrite(conn)
	first := make([]byte, 1)
	must(conn.Read(first))
	p.answers("PUT ok.test:80/up", ask.Once, func() {
		if got := string(first) + string(must(io.ReadAll(conn))); !strings.HasPrefix(got, "HTTP/1.0 200 OK") {
			t.Errorf("got %q", got)
		}
	})
	if arrived.Load() != 1 {
		t.Errorf("%d requests arrived, want 1", arrived.Load())
	}
}

func TestWhatWasAllowedOnceOutlastsASealButNotARevocation(t *testing.T) {
	l := newLab(t, askMode, "setup.allow=other.test:22")
	p := newPerson(l)
	l.serve(serverIP+":22", func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
	l.serve(otherIP+":22", answerAtEOF)
	setup := must(l.connect("other.test:22"))
	var conn net.Conn
	p.answers("ok.test:22", ask.Once, func() { conn = must(l.connect("ok.test:22")) })

	p.SetPolicy(l.Policy().Sealed())
	if _, err := setup.Read(make([]byte, 1)); err == nil {
		t.Error("the seal left a connection of setup's open")
	}
	must(conn.Write([]byte("x")))
	must(conn.Read(make([]byte, 1)))

	var waiting sync.WaitGroup
	waiting.Go(func() { l.wantRefused("ok.test:22") })
	p.sees("ok.test:22 x1")
	if err := p.apply(policy.Change{Action: policy.ActionRevoke, Rules: "ok.test"}); err != nil {
		t.Fatal(err)
	}
	waiting.Wait()
	if _, err := conn.Read(make([]byte, 1)); err == nil {
		t.Error("the revocation left the connection open")
	}
}

func TestTheExitEndsEveryWait(t *testing.T) {
	l := newLab(t, askMode)
	p := newPerson(l)
	conn := must(l.connect("ok.test:80"))
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\nHost: ok.test\r\n\r\n")
	p.sees("ok.test:80 x1")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	l.Drain(ctx)
	p.sees()
	l.wantEvent("deny http GET ok.test:80/", "the container exited before anyone answered")
	l.wantNoQueries()
}

func TestStandInsAreDistinctAndOfTheGuestsFamily(t *testing.T) {
	l := newLab(t, askMode)
	p, seen := newPerson(l), map[string]bool{}
	for i := range maxStandIns {
		seen[l.standInAddr(must(policy.ParseName(fmt.Sprint("n", i, ".test"))), false).String()] = true
	}
	if len(seen) != maxStandIns {
		t.Errorf("%d names share %d addresses", maxStandIns, len(seen))
	}
	if reply := l.query("ok.test", dns.TypeTXT); reply.Rcode != dns.RcodeSuccess || len(reply.Answer) > 0 {
		t.Errorf("got %v", reply)
	}
	l.configure("", guestIP6)
	l.serve("["+serverIP6+"]:22", answerAtEOF)
	standIn := l.query("ok.test", dns.TypeAAAA).Answer[0].(*dns.AAAA).AAAA.String()
	l.wantNoQueries()
	p.answers("ok.test:22", ask.Once, func() { l.wantReachable("[" + standIn + "]:22") })
}
