// Package live tracks a sandbox's policy as it changes, by sealing and by live rules, and stores those
// changes for the container's next start.
package live

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/policy"
)

// retryInterval is how often a change that could not be stored is tried again.
const retryInterval = time.Second

// Policy is a sandbox's present policy. It is safe for concurrent use.
type Policy struct {
	path string

	mu      sync.Mutex
	current *policy.Policy
	state   state
	// unsaved says that state has a restriction which the file lacks, and atRisk that a restart would lose it.
	unsaved, atRisk bool
	// retry is the next attempt to save, and closed says that there are to be no more.
	retry  *time.Timer
	closed bool
	// skipped describes the changes that could not be restored.
	skipped []string
	enforce func(*policy.Policy)
	log     func(audit.Record)
}

// Restore returns a container's policy: base, with the changes that are kept at path. If those
// cannot be read it fails, since they may have been a seal or a revocation.
func Restore(path string, c engine.Container, base *policy.Policy) (*Policy, error) {
	p := &Policy{path: path, current: base}
	var err error
	p.state, err = loadState(path)
	if errors.Is(err, fs.ErrNotExist) {
		p.state, err = state{Version: stateVersion, Container: c, Changes: []policy.Change{}}, nil
	}
	if err == nil && p.state.Container.Key() != c.Key() {
		err = fmt.Errorf("%s belongs to another container", path)
	}
	if err == nil {
		err = p.replay()
	}
	if err != nil {
		return nil, fmt.Errorf("restore the container's seal and live rules: %w; make a new container, or remove %s to start this one without them", err, path)
	}
	if p.current.InSetup() && !p.state.Marked {
		if err := p.beginSetup(base.SetupTimeout()); err != nil {
			return nil, fmt.Errorf("record when the setup phase ends: %w", err)
		}
	}
	return p, nil
}

// beginSetup records the setup phase. An earlier release may have recorded its end, without a marker.
func (p *Policy) beginSetup(timeout time.Duration) error {
	if p.state.SetupEnds.IsZero() {
		p.state.SetupEnds = time.Now().Add(timeout)
	}
	p.state.Marked = true
	m := markerFor(p.path)
	if err := m.create(); err != nil {
		return err
	}
	if err := p.state.save(p.path); err != nil {
		return errors.Join(err, m.remove())
	}
	return nil
}

// replay makes the changes again, under a configuration that may differ from the one they were made under.
func (p *Policy) replay() error {
	for _, change := range p.state.Changes {
		if change.Action == actionSeal {
			p.current = p.current.Sealed()
			continue
		}
		next, err := p.current.Apply(change)
		if err != nil && change.Action == policy.ActionRequest {
			// What it takes away must still go.
			p.skipped = append(p.skipped, fmt.Sprintf("the live rule %q no longer applies: %v", change.Rules, err))
			if next, err = p.current.Apply(change.Denials()); err != nil {
				return err
			}
		}
		switch {
		case err == nil:
			p.current = next
		case errors.Is(err, policy.ErrNotAllowed):
		case allows(change):
			p.skipped = append(p.skipped, fmt.Sprintf("the live rule %q no longer applies: %v", change.Rules, err))
		default:
			return err
		}
	}
	return nil
}

func allows(c policy.Change) bool {
	return slices.Contains([]policy.Action{policy.ActionAllow, policy.ActionAllowPrivate, policy.ActionAllowPush, policy.ActionAllowTools, policy.ActionRequest}, c.Action)
}

// Attach says where changes take effect and where they are logged, and logs the policy's warnings.
// It must precede Apply and Seal.
func (p *Policy) Attach(enforce func(*policy.Policy), log func(audit.Record)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.enforce, p.log = enforce, log
	p.warn(slices.Concat(p.skipped, p.current.Warnings()), nil)
}

func (p *Policy) warn(warnings, known []string) {
	slices.Sort(known)
	for _, warning := range warnings {
		if _, old := slices.BinarySearch(known, warning); !old {
			p.log(audit.Record{Source: audit.Host, Kind: audit.KindPolicy, Action: audit.ActionWarning, Reason: warning})
		}
	}
}

// Current returns the policy in force.
func (p *Policy) Current() *policy.Policy {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}

// SetupEnds returns when the caller must seal the sandbox at the latest, which may have passed. It
// is zero outside the setup phase.
func (p *Policy) SetupEnds() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.current.InSetup() {
		return time.Time{}
	}
	return p.state.SetupEnds
}

// Apply makes a live change. A revocation that cannot be stored takes effect all the same, and is stored
// as soon as it can be; the error says so.
func (p *Policy) Apply(c policy.Change) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c == p.state.lastRequest() {
		return nil
	}
	next, err := p.current.Apply(c)
	if err != nil {
		return err
	}
	return p.commit(c, next, "")
}

// Seal ends the setup phase for good, for the given reason. It does nothing outside that phase.
func (p *Policy) Seal(reason string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.current.InSetup() {
		return p.saveRestrictions()
	}
	return p.commit(policy.Change{Action: actionSeal}, p.current.Sealed(), reason)
}

// NoteResumed records that the container is about to run from a snapshot.
func (p *Policy) NoteResumed(id string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.state.Resumed = id
	return p.state.save(p.path)
}

// Close makes a last attempt to store what a full disk has refused, and stops trying. Call it before the
// container can start again.
func (p *Policy) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil
	}
	p.closed = true
	if p.retry != nil {
		p.retry.Stop()
	}
	return p.saveRestrictions()
}

// commit grants nothing that it cannot save, and restricts whether it can or not.
func (p *Policy) commit(c policy.Change, next *policy.Policy, reason string) error {
	changed := p.state
	changed.Changes = changed.with(c)
	if allows(c) {
		if err := changed.save(p.path); err != nil {
			return fmt.Errorf("save the change: %w", err)
		}
	}
	known := p.current.Warnings()
	p.state, p.current, p.unsaved = changed, next, !allows(c)
	p.atRisk = p.atRisk && p.unsaved || c.Action == policy.ActionRevoke
	if c.Action == actionSeal {
		err := markerFor(p.path).remove()
		p.atRisk = p.atRisk || err != nil
	}
	// Logged first, so that it comes before the connections which it closes.
	p.log(audit.Record{Source: audit.Host, Kind: audit.KindPolicy, Action: string(c.Action), Rule: c.Rules, Reason: reason})
	p.enforce(next)
	p.warn(next.Warnings(), known)
	return p.saveRestrictions()
}

// saveRestrictions brings the file up to date, or arranges to try again. It fails only if a restart
// would lose something.
func (p *Policy) saveRestrictions() error {
	if !p.unsaved {
		return nil
	}
	err := p.state.save(p.path)
	if err == nil {
		p.unsaved, p.atRisk = false, false
		return nil
	}
	if p.retry == nil && !p.closed {
		p.retry = time.AfterFunc(retryInterval, p.retrySave)
	}
	if !p.atRisk {
		return nil
	}
	return fmt.Errorf("the change is in force, and will be stored as soon as it can be, but is lost if the sandbox stops before then: %w", err)
}

func (p *Policy) retrySave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retry = nil
	if !p.closed {
		_ = p.saveRestrictions() // Whoever made the change has had the error.
	}
}
