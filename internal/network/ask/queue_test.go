package ask

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/policy"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type rig struct {
	*Queue
	t        *testing.T
	enforced *policy.Policy
	notified []Pending
}

func newRig(t *testing.T, annotations ...string) *rig {
	s := policy.Sandbox{Annotations: map[string]string{policy.AnnotationPrefix + "egress.mode": "ask"}}
	for _, a := range annotations {
		key, value, _ := strings.Cut(a, "=")
		s.Annotations[policy.AnnotationPrefix+key] = value
	}
	r := &rig{t: t, enforced: must(policy.New(must(policy.ParseConfig("", nil)), s))}
	r.Queue = NewQueue(Config{
		Policy: r.enforced, Enforce: func(p *policy.Policy) { r.enforced = p }, Log: func(audit.Record) {},
		Notify: func(p Pending) { r.notified = append(r.notified, p) },
	})
	return r
}

// ask returns once the request waits or has its outcome.
func (r *rig) ask(target string) <-chan string {
	outcome := make(chan string, 1)
	go func() {
		once, err := r.Ask(r.t.Context(), policy.Question{Request: must(policy.ParseRequest(target))})
		outcome <- fmt.Sprint(once, " ", err)
	}()
	synctest.Wait()
	return outcome
}

const stillWaiting, judgeAgain = "still waiting", "false <nil>"

func (r *rig) want(outcome <-chan string, want string) {
	r.t.Helper()
	synctest.Wait()
	got := stillWaiting
	if len(outcome) > 0 {
		got = <-outcome
	}
	if !strings.Contains(got, want) {
		r.t.Errorf("got %q, want %q", got, want)
	}
}

func TestEachRequestHasTwoMinutesOfItsOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		first := r.ask("ok.test")
		time.Sleep(2*time.Minute - time.Second)
		second := r.ask("ok.test")
		r.want(first, stillWaiting)
		id := r.List()[0].ID
		time.Sleep(time.Second)
		r.want(first, "false nobody answered within 2m")
		r.want(second, stillWaiting)
		if err := r.Answer(id, Once, nil); err != nil || len(r.notified) != 1 {
			t.Errorf("got %v, after %d notifications", err, len(r.notified))
		}
		r.want(second, "true <nil>")
		if err := r.Answer(id, Always, nil); !errors.Is(err, ErrNotWaiting) {
			t.Errorf("a late answer gave %v", err)
		}
	})
}

func TestWaitingIsCapped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		for i := range maxQuestions {
			r.want(r.ask(fmt.Sprint("n", i, ".test")), stillWaiting)
		}
		r.want(r.ask("more.test"), "32 questions are already waiting")
		for range maxWaiting - maxQuestions {
			r.want(r.ask("n0.test"), stillWaiting)
		}
		r.want(r.ask("n0.test"), "256 requests are already waiting")
		if err := r.Answer(r.List()[0].ID, No, nil); err != nil {
			t.Error(err)
		}
		r.want(r.ask("more.test"), stillWaiting)
	})
}

func TestAChangeOfPolicyEndsOnlyTheWaitsThatItAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "setup.allow=setup.test")
		covered, other := r.ask("a.ok.test"), r.ask("other.test")
		r.SetPolicy(must(r.enforced.Sealed().Apply(policy.Change{Action: policy.ActionAllow, Rules: "*.ok.test"})))
		r.want(covered, judgeAgain)
		r.want(other, stillWaiting)
		full := errors.New("the disk is full")
		if err := r.Answer(r.List()[0].ID, Always, func(policy.Change) error { return full }); !errors.Is(err, full) {
			t.Errorf("got %v", err)
		}
		r.want(other, stillWaiting)
	})
}

// The gateway may be in the guest's hands.
func TestOnlyWhatThePolicyWouldAskIsAsked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "egress.deny=no.test", "egress.allow=ok.test")
		for _, target := range []string{"no.test", "ok.test", "10.0.0.7", "169.254.169.254:80", "localhost:22", "udp://time.test:123", "db:5432", "CONNECT other.test"} {
			r.want(r.ask(target), judgeAgain)
		}
		if len(r.notified) > 0 {
			t.Errorf("asked about %v", r.notified)
		}
	})
}

func TestAskingOnlyWhileSomeoneIsAttached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "egress.ask-when=attached")
		r.want(r.ask("ok.test"), judgeAgain)
		var detach []context.CancelFunc
		var seen [2][]Pending
		for i := range seen {
			ctx, cancel := context.WithCancel(t.Context())
			detach = append(detach, cancel)
			go r.Attach(ctx, func(all []Pending) { seen[i] = all })
		}
		synctest.Wait()
		waiting := r.ask("ok.test")
		time.Sleep(reportDelay)
		synctest.Wait()
		if !r.enforced.Asks() || len(seen[0]) != 1 || len(seen[1]) != 1 {
			t.Errorf("the clients saw %v", seen)
		}
		detach[0]()
		r.want(waiting, stillWaiting)
		detach[1]()
		r.want(waiting, "nobody is attached")
		if r.enforced.Asks() {
			t.Error("the gateway still asks")
		}
	})
}

func TestTheHookGetsTheGuestsTextOnlyAsData(t *testing.T) {
	out := t.TempDir() + "/out"
	failures := make(chan audit.Record)
	h := NewHook([]string{"/bin/sh", "-c", `{ cat; echo "$# $AGENTBOX_SANDBOX $AGENTBOX_ID $AGENTBOX_REQUEST"; } >>"$0"; exit 3`, out},
		Sandbox{ID: "1234", Name: "agent"}, func(r audit.Record) { failures <- r })
	waiting := Pending{ID: "b", Request: "GET ok.test:80/$(reboot)"}
	for range 2 * maxQuestions {
		h.Notify(Pending{ID: "answered"})
	}
	h.Notify(waiting)
	go h.Run(t.Context(), func() []Pending { return []Pending{waiting} })
	if r := <-failures; !strings.Contains(r.Error, "exit status 3") {
		t.Errorf("logged %+v", r)
	}
	input, variables, _ := strings.Cut(string(must(os.ReadFile(out))), "\n")
	var got struct{ Sandbox, Name, ID, Request string }
	if err := json.Unmarshal([]byte(input), &got); err != nil || fmt.Sprint(got) != "{1234 agent b "+waiting.Request+"}" || variables != "0 agent b "+waiting.Request+"\n" {
		t.Errorf("the hook got %q and %q: %v", input, variables, err)
	}
}
