// Package inbox follows running sandboxes for a person who decides about them: what waits in each, and what
// each has lately been denied. It counts as attached to all that it follows.
package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/policy"
)

const (
	// backlog is how far back denials are read, since people look after something has failed.
	backlog = 5 * time.Minute
	// maxDenials is how many different ones are kept of a sandbox. The oldest give way.
	maxDenials = 256
)

// Waiting is a question of a sandbox's.
type Waiting struct {
	Box boxes.Box
	ask.Pending
}

// Denial stands for the denials that one rule would lift, or for those alike that none would.
type Denial struct {
	Box boxes.Box
	// Record is the latest of them, and Count their number.
	Record audit.Record
	Count  int64
}

// Key is the same for the same denial of a sandbox.
func (d Denial) Key() string {
	r := d.Record
	return cmp.Or(r.Fix, r.Destination()+" "+r.Reason)
}

// Change returns the live change that would allow what was denied, if there is one.
func (d Denial) Change() (policy.Change, bool) {
	key, rule, _ := strings.Cut(strings.TrimPrefix(d.Record.Fix, policy.AnnotationPrefix), "=")
	return policy.Fix{Key: key, Rule: rule}.Change()
}

// Inbox is not safe for concurrent use.
type Inbox struct {
	presets  []policy.Preset
	since    time.Time
	followed []*followed
}

type followed struct {
	box       boxes.Box
	log       *os.File
	reader    *audit.Reader
	approvals *report.Approvals
	denials   []Denial
	dismissed map[string]bool // by the keys of denials

	lists   <-chan []ask.Pending // nil if the shim is of a release that does not ask
	detach  context.CancelFunc
	pending []ask.Pending
	// answered is the id of the last question that was answered, which a list may still have.
	answered string
}

// New takes the host's presets, since a live change may name one.
func New(presets []policy.Preset) *Inbox {
	return &Inbox{presets: presets, since: time.Now().Add(-backlog)}
}

// Update follows the given sandboxes and no others, and takes in what is new. One that fails does not
// keep the others from being updated.
func (in *Inbox) Update(running []boxes.Box) (err error) {
	in.followed = slices.DeleteFunc(in.followed, func(f *followed) bool {
		gone := !slices.ContainsFunc(running, func(b boxes.Box) bool { return b.Key == f.box.Key })
		if gone {
			f.close()
		}
		return gone
	})
	for _, b := range running {
		f, failure := in.follow(b)
		if failure == nil {
			f.receive()
			failure = f.read(in.since)
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", b, failure))
		}
	}
	return err
}

func (in *Inbox) find(b boxes.Box) *followed {
	if i := slices.IndexFunc(in.followed, func(f *followed) bool { return f.box.Key == b.Key }); i >= 0 {
		return in.followed[i]
	}
	return nil
}

func (in *Inbox) follow(b boxes.Box) (_ *followed, err error) {
	if f := in.find(b); f != nil {
		return f, nil
	}
	f := &followed{box: b, dismissed: map[string]bool{}}
	if f.approvals, err = report.NewApprovals(in.presets); err != nil {
		return nil, err
	}
	_, _ = b.Socket.Flush() // A log that is behind is still worth reading.
	if f.log, err = os.Open(b.Log); err != nil {
		return nil, err
	}
	f.reader = audit.NewReader(f.log)
	f.attach()
	in.followed = append(in.followed, f)
	return f, nil
}

func (f *followed) attach() {
	var ctx context.Context
	ctx, f.detach = context.WithCancel(context.Background())
	var err error
	if f.lists, err = f.box.Socket.Attach(ctx); err != nil {
		f.lists = nil
	}
}

func (f *followed) receive() {
	select {
	case list, attached := <-f.lists:
		f.pending = list
		if !attached { // It has restarted since the last look.
			f.detach()
			f.attach()
		}
	default:
	}
}

func (f *followed) read(since time.Time) error {
	changed := false
	for r := range f.reader.Records() {
		f.approvals.Note(r)
		changed = changed || r.Kind == audit.KindPolicy
		if policy.Action(r.Action) == policy.ActionRevoke {
			delete(f.dismissed, policy.Fix{Key: report.KeyAllow, Rule: r.Rule}.String())
			delete(f.dismissed, policy.Fix{Key: report.KeyAllowPrivate, Rule: r.Rule}.String())
		}
		if r.Verdict == audit.Deny && !r.Closed && r.Time.After(since) {
			f.add(Denial{f.box, r, r.Events()})
		}
	}
	if changed {
		f.denials = slices.DeleteFunc(f.denials, func(d Denial) bool { return f.approvals.Covers(d.Record) })
	}
	return f.reader.Err()
}

func (f *followed) add(d Denial) {
	key := d.Key()
	switch i := slices.IndexFunc(f.denials, func(old Denial) bool { return old.Key() == key }); {
	case f.dismissed[key] || f.approvals.Covers(d.Record): // A count is written after the events in it.
	case i >= 0:
		d.Count += f.denials[i].Count
		f.denials[i] = d
	default:
		f.denials = append(f.denials[max(0, len(f.denials)+1-maxDenials):], d)
	}
}

// Waiting returns the questions, oldest first.
func (in *Inbox) Waiting() (all []Waiting) {
	for _, f := range in.followed {
		for _, p := range f.pending {
			if p.ID != f.answered {
				all = append(all, Waiting{f.box, p})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Waiting) int { return a.Since.Compare(b.Since) })
	return all
}

// Denials returns those that have been neither allowed nor dismissed, each sandbox's in the order in which
// they first came.
func (in *Inbox) Denials() (all []Denial) {
	for _, f := range in.followed {
		all = append(all, f.denials...)
	}
	return all
}

// Answer answers a question. The denials that a no leads to are dismissed.
func (in *Inbox) Answer(w Waiting, answer ask.Answer) error {
	if err := w.Box.Socket.Answer(w.ID, answer); err != nil {
		return err
	}
	if answer == ask.No {
		annotation := strings.TrimSuffix(w.Fix, w.Rule)
		for rule := range strings.SplitSeq(w.Rule, ",") { // Each ref of a push has a denial of its own.
			in.Dismiss(Denial{Box: w.Box, Record: audit.Record{Fix: audit.Printable(annotation + rule)}})
		}
	}
	if f := in.find(w.Box); f != nil {
		f.answered = w.ID
		f.pending = slices.DeleteFunc(f.pending, func(p ask.Pending) bool { return p.ID == w.ID })
	}
	return nil
}

// Allow adds the rule that lifts a denial.
func (in *Inbox) Allow(d Denial) error {
	change, ok := d.Change()
	if !ok {
		return errors.New("no live rule can allow that")
	}
	err := d.Box.Socket.Apply(change)
	if err == nil {
		in.Dismiss(d)
	}
	return err
}

// Dismiss leaves a denial out from now on, unless its rule is revoked.
func (in *Inbox) Dismiss(d Denial) {
	if f := in.find(d.Box); f != nil {
		f.dismissed[d.Key()] = true
		f.denials = slices.DeleteFunc(f.denials, func(other Denial) bool { return other.Key() == d.Key() })
	}
}

// Close detaches from all sandboxes.
func (in *Inbox) Close() { _ = in.Update(nil) } // Only following can fail.

func (f *followed) close() {
	f.detach()
	f.log.Close()
}
