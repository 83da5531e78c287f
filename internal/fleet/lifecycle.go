package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/policy"
)

const (
	// watchInterval is how late a time-out can be.
	watchInterval = 250 * time.Millisecond
	// checkInterval is how often a shim is asked whether its VM runs, and is idle.
	checkInterval = 5 * time.Second
	retryInterval = 2 * time.Second
	sweepInterval = time.Minute
)

// Kill removes a sandbox, running or paused. Its log stays.
func (f *Fleet) Kill(ctx context.Context, id string) error {
	e, err := f.takeAsItIs(ctx, id)
	if err != nil {
		return err
	}
	defer e.release()
	return f.remove(e)
}

// remove can be called again after a failure. The caller has the turn, as for all that follows.
func (f *Fleet) remove(e *entry) error {
	e.stop(failf(ErrNotRunning, "the sandbox %s has been killed, or has timed out", e.id))
	if e.box != nil {
		if e.State.isPublic() {
			// On a full disk this fails, and the removal is what makes room.
			_ = f.update(e, func(r *record) { r.State = stateRemoving })
		}
		f.set(e, func() { e.State = stateRemoving })
		remove := e.box.Remove
		if e.Started.IsZero() { // Nobody has used it.
			remove = e.box.Purge
		}
		if err := remove(f.steady()); err != nil {
			return err
		}
	}
	f.set(e, func() { e.State = stateRemoved; delete(f.entries, e.id) })
	return f.dropStored(e.Snapshot)
}

// SetTimeout has a running sandbox end after timeout, from now.
func (f *Fleet) SetTimeout(ctx context.Context, id string, timeout time.Duration) error {
	e, err := f.take(ctx, id)
	if err != nil {
		return err
	}
	defer e.release()
	switch {
	case e.State == stateRunning:
		return f.setTimeout(e, timeout)
	case !e.Idle:
		return kindError{pausedError(id), ErrConflict}
	}
	if err := e.checkTimeout(timeout, 0); err != nil {
		return err
	}
	return f.update(e, func(r *record) { r.Timeout, r.Ends = timeout, time.Now().Add(timeout) })
}

func (f *Fleet) setTimeout(e *entry, timeout time.Duration) error {
	if err := e.checkTimeout(timeout, time.Since(e.Booted)); err != nil {
		return err
	}
	return f.update(e, func(r *record) { r.endIn(timeout) })
}

// Connect resumes a sandbox if it is paused, and has it run for at least timeout. Zero stands for the default.
func (f *Fleet) Connect(ctx context.Context, id string, timeout time.Duration) (info Info, resumed bool, err error) {
	e, err := f.take(ctx, id)
	if err != nil {
		return Info{}, false, err
	}
	defer e.release()
	if resumed = e.State == statePaused; resumed {
		var kept time.Time
		if e.Idle {
			kept = e.Ends
		}
		err = f.resume(ctx, e, cmp.Or(timeout, e.within(DefaultTimeout)), kept)
	} else if timeout == 0 && time.Until(e.Ends) < DefaultTimeout {
		err = f.update(e, func(r *record) { r.endIn(DefaultTimeout) })
	} else if timeout < 0 || time.Until(e.Ends) < timeout {
		err = f.setTimeout(e, timeout)
	}
	return e.info(), resumed, err
}

// SetNetwork replaces the egress that a sandbox has asked for, and closes the connections that are then not allowed.
func (f *Fleet) SetNetwork(ctx context.Context, id string, n Network) error {
	e, err := f.take(ctx, id)
	if err != nil {
		return err
	}
	defer e.release()
	// The shim has the configuration that it started with, and the limits may be lower by now.
	cfg, err := f.loadConfig()
	if err != nil {
		return err
	}
	p, err := policy.New(cfg, policy.Sandbox{Annotations: e.box.Spec.Annotations, HostNetwork: true})
	if err != nil {
		return fmt.Errorf("the template %s: %w", e.Base, err)
	}
	next := e.Settings
	next.Network = n
	if err := checkSettings(next, p); err != nil {
		return err
	}
	if e.State == stateRunning {
		if err := f.applyNetwork(e.box, n); err != nil {
			return err
		}
	}
	if err = f.update(e, func(r *record) { r.Network = n }); err != nil && e.State == stateRunning {
		err = errors.Join(err, f.applyNetwork(e.box, e.Network))
	}
	return err
}

// Pause saves a sandbox to disk, and ends its VM. It fails with ErrConflict if it is paused already.
func (f *Fleet) Pause(ctx context.Context, id string) error {
	e, err := f.take(ctx, id)
	if err != nil {
		return err
	}
	defer e.release()
	switch {
	case e.State == stateRunning:
		return f.pause(e, false)
	case e.Idle: // From now on it is not to time out.
		return f.update(e, func(r *record) { r.Idle = false })
	}
	return failf(ErrConflict, "the sandbox %s is paused already", id)
}

func (f *Fleet) pause(e *entry, idle bool) error {
	e.stop(pausedError(e.id))
	stored := newStoredName()
	defer f.pin(stored)()
	if err := f.update(e, func(r *record) { r.State = statePausing }); err != nil {
		f.set(e, func() {})
		return err
	}
	// Frozen first, so that nothing is done between the save and the end, to be done again after a resume.
	err := e.box.Freeze(f.steady())
	if err == nil {
		_, err = e.box.Box().Socket.Save(stored, func(control.Progress) {})
	}
	if err == nil {
		err = f.update(e, func(r *record) { r.State, r.Snapshot, r.Paused, r.Idle = stateStopping, stored, time.Now(), idle })
	}
	return errors.Join(err, f.settle(e))
}

// resume has the sandbox end after timeout, or at notBefore if that is later.
func (f *Fleet) resume(ctx context.Context, e *entry, timeout time.Duration, notBefore time.Time) error {
	cfg, err := f.loadConfig()
	if err != nil {
		return err
	}
	p, err := f.plan(cfg, e.Settings, e.snapshot(e.Snapshot))
	if err != nil {
		return fmt.Errorf("resume %s: %s", e.id, err.Error()) // Not its kind: the sandbox itself has been found.
	}
	if err := p.checkTimeout(timeout, 0); err != nil {
		return err
	}
	f.set(e, func() {
		if err = cmp.Or(f.checkRoom(p.max), checkMemory()); err == nil {
			e.State = stateResuming
		}
	})
	if err != nil {
		return err
	}
	stored := e.Snapshot
	if err = f.update(e, func(r *record) { r.TTL = p.TTL }); err == nil {
		err = f.start(ctx, e, func(ctx context.Context) (*manager.Sandbox, error) {
			box := *e.box
			box.Spec.Annotations = p.spec.Annotations
			return box.Rewind(ctx, stored)
		})
	}
	if err == nil {
		err = f.update(e, func(r *record) {
			r.State, r.Snapshot, r.Paused, r.Idle = stateRunning, "", time.Time{}, false
			r.endIn(max(timeout, time.Until(notBefore)))
		})
	}
	if err != nil {
		return errors.Join(err, f.settle(e))
	}
	f.warn(e, f.dropStored(stored))
	return nil
}

// settle brings a sandbox to a state in which it can stay, whatever was cut short, and removes one that has died.
func (f *Fleet) settle(e *entry) error {
	switch e.State {
	case stateStarting, stateFilling, stateRemoving:
		return f.remove(e)
	case stateStopping, stateResuming:
		if err := e.box.Stop(f.steady(), 0); err != nil {
			return err
		}
		return f.update(e, func(r *record) { r.State = statePaused })
	case statePaused:
		if _, err := f.Manager.Find(f.steady(), e.id); errors.Is(err, manager.ErrNotFound) { // By `agentbox rm`.
			return f.remove(e)
		}
	case statePooled, stateRunning, statePausing:
		status, err := e.box.Box().Socket.Status()
		if errors.Is(err, control.ErrNotRunning) || err == nil && !status.Running {
			return f.remove(e)
		}
		if e.State == statePausing {
			if err := e.box.Thaw(f.steady()); err != nil {
				return err
			}
			return f.update(e, func(r *record) { r.State = stateRunning })
		}
	}
	return nil
}

// watch does what is due, until Close.
func (f *Fleet) watch() {
	f.sweep()
	for ticks, sweeps := time.Tick(watchInterval), time.Tick(sweepInterval); ; {
		f.mu.Lock()
		for _, e := range f.entries {
			if e.isDue() && e.turn.TryAcquire(1) {
				e.checked = time.Now()
				f.workers.Go(func() {
					defer e.release()
					if err := f.tend(e); err != nil {
						f.warn(e, err)
						f.set(e, func() { e.retryAt = time.Now().Add(retryInterval) })
					}
				})
			}
		}
		f.mu.Unlock()
		select {
		case <-ticks:
		case <-sweeps:
			f.sweep()
		case <-f.life.Done():
			return
		}
	}
}

func (e *entry) hasTimedOut() bool {
	return (e.State == stateRunning || e.State == statePaused && e.Idle) && !time.Now().Before(e.Ends)
}

func (e *entry) hasLapsed() bool {
	return e.State == statePaused && e.DeleteAfter > 0 && time.Since(e.Paused) >= e.DeleteAfter
}

// isDue is called with Fleet.mu.
func (e *entry) isDue() bool {
	interval := checkInterval
	if e.PauseAfter > 0 {
		interval = min(interval, e.PauseAfter/4)
	}
	switch {
	case time.Now().Before(e.retryAt):
		return false
	case e.State == stateRunning || e.State == statePooled:
		return e.hasTimedOut() || time.Since(e.checked) >= interval
	case e.State == statePaused:
		return e.hasTimedOut() || e.hasLapsed() || time.Since(e.checked) >= sweepInterval
	}
	return true
}

func (f *Fleet) tend(e *entry) error {
	if err := f.settle(e); err != nil {
		return err
	}
	switch {
	case e.hasLapsed() || e.hasTimedOut() && !e.AutoPause:
		return f.remove(e)
	case e.hasTimedOut() && e.Idle:
		return f.update(e, func(r *record) { r.Idle = false })
	case e.hasTimedOut():
		return f.pauseUnasked(e, false)
	case e.State != stateRunning || e.PauseAfter == 0:
		return nil
	}
	idleFor, err := e.box.Box().Socket.IdleFor()
	if err != nil || idleFor < e.PauseAfter {
		return err
	}
	f.mu.Lock()
	idle := e.calls == 0 && time.Since(e.lastCall) >= e.PauseAfter && time.Since(e.Started) >= e.PauseAfter
	if idle {
		e.stop(pausedError(e.id)) // A call that comes now waits, and then resumes it.
	}
	f.mu.Unlock()
	if !idle {
		return nil
	}
	return f.pauseUnasked(e, true)
}

// pauseUnasked leaves a sandbox that cannot be saved running, since nothing of it is to be lost. Each attempt
// interrupts it, so the next is a minute later.
func (f *Fleet) pauseUnasked(e *entry, idle bool) error {
	if err := f.pause(e, idle); err != nil {
		f.warn(e, fmt.Errorf("it was to be paused, and goes on running: %w", err))
		f.set(e, func() { e.retryAt = time.Now().Add(time.Minute) })
	}
	return nil
}
