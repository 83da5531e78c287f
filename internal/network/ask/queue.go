// Package ask keeps the requests that wait for a person, in the shim.
//
// The gateway says only what the guest wants. The queue judges that by the shim's own policy, so what a person
// is shown, and the rule that "always" adds, are never the gateway's text.
package ask

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/policy"
)

const (
	// maxQuestions bounds what a person is asked at once, and maxWaiting the connections and requests behind
	// that. Those are a quarter of the gateway's, so allowed traffic goes on.
	maxQuestions = 32
	maxWaiting   = 256
)

// Pending is a question, which stands for all the requests that wait for the same thing. Its text is printable.
type Pending struct {
	ID string `json:"id"`
	// Request says in a line what is waiting.
	Request string `json:"request"`
	Host    string `json:"host"`
	Port    uint16 `json:"port"`
	Method  string `json:"method,omitempty"`
	Path    string `json:"path,omitempty"`
	// Operations are the refs, mutations or tools in question, if the request itself is allowed.
	Operations []policy.Operation `json:"operations,omitempty"`
	// Rule is what the answer Always allows, and Fix the same as an annotation.
	Rule string `json:"rule"`
	Fix  string `json:"fix"`
	// Count is how many wait. Expires is when the one that has waited longest is denied.
	Count   int       `json:"count"`
	Since   time.Time `json:"since"`
	Expires time.Time `json:"expires"`
}

// Answer is what a person says.
type Answer string

// The answers.
const (
	Once   Answer = "once"   // let through what is waiting, and ask again next time
	Always Answer = "always" // add the rule
	No     Answer = "no"     // deny what is waiting, and ask again next time
)

// ErrNotWaiting is the error for an answer that comes too late.
var ErrNotWaiting = errors.New("that request is not waiting any more")

var (
	errRefused  = errors.New("a person said no")
	errDetached = errors.New("nobody is attached to ask")
)

// Config is what a [Queue] needs.
type Config struct {
	Policy *policy.Policy
	// Enforce returns once the gateway goes by a policy.
	Enforce func(*policy.Policy)
	Log     func(audit.Record)
	// Notify is told of each new question, and must not block.
	Notify func(Pending)
}

// Queue is a sandbox's waiting requests. It is safe for concurrent use.
type Queue struct {
	cfg Config

	// mu is held while the gateway is given a policy, so a question is never judged by an older one than it was raised by.
	mu sync.Mutex
	// base is the sandbox's policy, and current what that comes to with or without someone attached.
	base, current *policy.Policy
	questions     []*question
	waiting       int
	// attached has a channel for each client, which is told of changes.
	attached map[chan struct{}]struct{}
}

type question struct {
	policy.Question
	id, text string
	fix      policy.Fix
	since    time.Time
	waiters  []*waiter
}

type waiter struct {
	expires time.Time
	result  chan result
}

type result struct {
	once bool
	err  error
}

// NewQueue returns an empty queue. The gateway must start with cfg.Policy.
func NewQueue(cfg Config) *Queue {
	return &Queue{cfg: cfg, base: cfg.Policy, current: cfg.Policy, attached: map[chan struct{}]struct{}{}}
}

// Ask waits for an answer. An error says why the request is denied. Otherwise it is either allowed this once,
// or is to be judged again, since the policy has an answer of its own by now.
func (q *Queue) Ask(ctx context.Context, about policy.Question) (once bool, err error) {
	asked, w, timeout, err := q.join(about)
	if w == nil {
		return false, err
	}
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	select {
	case r := <-w.result:
		return r.once, r.err
	case <-timer.C:
		q.leave(asked, w, fmt.Errorf("nobody answered within %s", policy.FormatDuration(timeout)))
	case <-ctx.Done():
		q.leave(asked, w, ctx.Err())
	}
	r := <-w.result // An answer may have come first.
	return r.once, r.err
}

// join returns no waiter if there is nothing to wait for.
func (q *Queue) join(about policy.Question) (*question, *waiter, time.Duration, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	d := q.current.DecideQuestion(about)
	if !d.Ask {
		return nil, nil, 0, nil
	}
	text := about.String()
	i := slices.IndexFunc(q.questions, func(other *question) bool { return other.text == text })
	switch {
	case q.waiting == maxWaiting:
		return nil, nil, 0, fmt.Errorf("%d requests are already waiting for an answer", maxWaiting)
	case i < 0 && len(q.questions) == maxQuestions:
		return nil, nil, 0, fmt.Errorf("%d questions are already waiting for an answer", maxQuestions)
	}
	defer q.changed()
	now, timeout := time.Now().UTC(), q.current.AskTimeout()
	w := &waiter{expires: now.Add(timeout), result: make(chan result, 1)}
	q.waiting++
	if i >= 0 {
		q.questions[i].waiters = append(q.questions[i].waiters, w)
		return q.questions[i], w, timeout, nil
	}
	// The id is random, so that none from before a restart answers another question.
	asked := &question{Question: about, id: strings.ToLower(rand.Text()[:8]), text: text, fix: d.Fix, since: now, waiters: []*waiter{w}}
	q.questions = append(q.questions, asked)
	p := asked.pending()
	if len(about.Operations) > 0 {
		d.Reason = "no rule allows " + text // The decision's names only the first.
	}
	q.cfg.Log(audit.Record{Source: audit.Host, Kind: audit.KindAsk, Host: p.Host, Port: p.Port, Method: p.Method, Path: p.Path, Reason: d.Reason, Fix: p.Fix})
	q.cfg.Notify(p)
	return asked, w, timeout, nil
}

func (q *Queue) leave(asked *question, w *waiter, why error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if slices.Contains(asked.waiters, w) {
		q.release(asked, result{err: why}, w)
	}
}

// release ends the wait of some of a question's requests. q.mu must be held.
func (q *Queue) release(asked *question, r result, waiters ...*waiter) {
	for _, w := range waiters {
		w.result <- r
	}
	q.waiting -= len(waiters)
	asked.waiters = slices.DeleteFunc(slices.Clone(asked.waiters), func(w *waiter) bool { return slices.Contains(waiters, w) })
	if len(asked.waiters) == 0 {
		q.questions = slices.DeleteFunc(q.questions, func(other *question) bool { return other == asked })
	}
	q.changed()
}

func (q *Queue) changed() {
	for client := range q.attached {
		select {
		case client <- struct{}{}:
		default:
		}
	}
}

func (asked *question) pending() Pending {
	r, ops := asked.Request, slices.Clone(asked.Operations)
	for i := range ops {
		ops[i].Name = audit.Printable(ops[i].Name)
	}
	return Pending{
		ID: asked.id, Request: asked.text, Host: r.Host(), Port: r.Port, Method: audit.Printable(r.Method), Path: audit.Printable(r.Path),
		Operations: ops, Rule: asked.fix.Rule, Fix: asked.fix.String(), Count: len(asked.waiters), Since: asked.since, Expires: asked.waiters[0].expires,
	}
}

// List returns the questions, oldest first.
func (q *Queue) List() []Pending {
	q.mu.Lock()
	defer q.mu.Unlock()
	all := []Pending{}
	for _, asked := range q.questions {
		all = append(all, asked.pending())
	}
	return all
}

// Answer answers the question with the given id. For Always it calls apply, which must lead to [Queue.SetPolicy].
func (q *Queue) Answer(id string, answer Answer, apply func(policy.Change) error) error {
	fix, err := q.settle(id, answer)
	if err != nil || answer != Always {
		return err
	}
	change, ok := fix.Change()
	if !ok {
		return fmt.Errorf("a running sandbox cannot be given %s; allow it once", fix)
	}
	return apply(change)
}

// settle carries out Once and No, and returns the question's rule.
func (q *Queue) settle(id string, answer Answer) (policy.Fix, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.questions, func(asked *question) bool { return asked.id == id })
	if i < 0 {
		return policy.Fix{}, ErrNotWaiting
	}
	asked := q.questions[i]
	record := audit.Record{Source: audit.Host, Kind: audit.KindPolicy, Rule: asked.text}
	switch answer {
	case Once:
		record.Action = audit.ActionAllowOnce
		q.cfg.Log(record)
		q.release(asked, result{once: true}, asked.waiters...)
	case No:
		record.Action = audit.ActionDenyOnce
		q.cfg.Log(record)
		q.release(asked, result{err: errRefused}, asked.waiters...)
	case Always:
	default:
		return policy.Fix{}, fmt.Errorf("%q is not an answer; say %s, %s or %s", answer, Once, Always, No)
	}
	return asked.fix, nil
}

// SetPolicy gives the gateway a new policy, and ends the wait of whatever that has an answer for.
func (q *Queue) SetPolicy(p *policy.Policy) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.base = p
	q.enforce(result{})
}

// enforce gives r to the requests that can no longer be asked about. q.mu must be held.
func (q *Queue) enforce(r result) {
	q.current = q.base
	if len(q.attached) > 0 {
		q.current = q.base.Attached()
	}
	q.cfg.Enforce(q.current)
	for _, asked := range slices.Clone(q.questions) {
		// One whose rule has changed is asked anew, so that no answer means other than what was shown.
		if d := q.current.DecideQuestion(asked.Question); !d.Ask || d.Fix != asked.fix {
			q.release(asked, r, asked.waiters...)
		}
	}
}

// Attach counts as someone who is there to answer, until ctx ends. It reports the questions once that is in
// force, and again when they change.
func (q *Queue) Attach(ctx context.Context, report func([]Pending)) {
	client := make(chan struct{}, 1)
	q.setAttached(func() { q.attached[client] = struct{}{} })
	defer q.setAttached(func() { delete(q.attached, client) })
	for {
		report(q.List())
		select {
		case <-client:
		case <-ctx.Done():
			return
		}
		// A guest can change the list as fast as it likes.
		select {
		case <-time.After(reportDelay):
		case <-ctx.Done():
			return
		}
	}
}

const reportDelay = 50 * time.Millisecond

func (q *Queue) setAttached(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
	if asks := q.base.Asks() || len(q.attached) > 0 && q.base.Attached().Asks(); asks != q.current.Asks() {
		q.enforce(result{err: errDetached})
	}
}
