package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
	"github.com/agentbox/agentbox/policy"
)

const (
	// maxSettings bounds a sandbox's metadata, variables and rules together, as JSON.
	maxSettings = 256 << 10
	// minFreeMemory is how much the host must have available for another VM to start.
	minFreeMemory = 256 << 20
	denyKey       = policy.AnnotationPrefix + "egress.deny"
)

// plan is a sandbox that has been found acceptable, and does not exist yet.
type plan struct {
	record
	spec   manager.Spec
	policy *policy.Policy
	// max is api.max_sandboxes.
	max int
}

func (f *Fleet) loadConfig() (*policy.Config, error) { return hostconfig.Load(f.Config) }

// plan checks settings under the host's present configuration. from is nil unless the sandbox starts from a snapshot.
func (f *Fleet) plan(cfg *policy.Config, s Settings, from *Snapshot) (*plan, error) {
	base := s.Template
	if from != nil {
		base = from.Base
	}
	t, ok := cfg.Template(base)
	if !ok {
		return nil, failf(ErrNotFound, "this host has no template or snapshot %.80q; add [templates.NAME] to %s, or use one of: %s",
			base, cmp.Or(f.Config, policy.DefaultConfigPath), strings.Join(cfg.TemplateNames(), ", "))
	}
	p := &plan{
		record: record{Version: recordVersion, State: stateStarting, Settings: s, Base: t.Name, PauseAfter: t.PauseAfter, DeleteAfter: t.DeleteAfter},
		spec:   manager.Spec{Image: t.Image, User: t.User, Annotations: t.Annotations, Config: f.Config, Labels: map[string]string{label: t.Name}},
		max:    cfg.API.MaxSandboxes,
	}
	if from == nil {
		p.Template = t.Name
	} else {
		p.spec.Image, p.spec.User, p.Machine = from.Image, from.User, from.Machine
		maps.DeleteFunc(p.spec.Annotations, func(key, _ string) bool { return strings.HasPrefix(key, policy.AnnotationPrefix+"vm.") })
		p.spec.Annotations[manager.FromAnnotation] = from.Stored
	}
	p.spec.Annotations[denyKey] = strings.Join(f.Deny, ",")

	var err error
	if p.policy, err = policy.New(cfg, policy.Sandbox{Annotations: p.spec.Annotations, HostNetwork: true}); err != nil {
		return nil, fmt.Errorf("the template %s: %w", t.Name, err)
	}
	p.TTL = p.policy.TTL()
	if vm := p.policy.VM(); from == nil {
		p.Machine = Machine{cmp.Or(vm.CPUs, cfg.VM.CPUs), cmp.Or(vm.Memory, cfg.VM.Memory), cmp.Or(vm.Disk, cfg.VM.Disk)}
	}
	if err := checkSettings(s, p.policy); err != nil {
		return nil, err
	}
	p.spec.Mounts, err = f.mounts(s.Volumes)
	return p, err
}

func checkSettings(s Settings, p *policy.Policy) error {
	if data, err := json.Marshal(s); err != nil || len(data) > maxSettings {
		return failf(ErrInvalid, "a sandbox's metadata, variables and rules are at most %d KiB together", maxSettings>>10)
	}
	change, err := s.Network.change()
	if err == nil {
		_, err = p.Apply(change)
	}
	if err = cmp.Or(err, inside.CheckEnv(s.Env)); err != nil {
		return kindError{err, ErrInvalid}
	}
	return nil
}

// Create starts a sandbox, which ends after timeout. Zero stands for the default.
func (f *Fleet) Create(ctx context.Context, s Settings, timeout time.Duration) (Info, error) {
	cfg, err := f.loadConfig()
	if err != nil {
		return Info{}, err
	}
	stamp := f.configStamp()
	var from *Snapshot
	s.Template = cmp.Or(s.Template, policy.DefaultTemplate)
	if _, isTemplate := cfg.Template(s.Template); !isTemplate {
		var unpin func()
		if from, unpin, err = f.openSnapshot(s.Template); err == nil {
			defer unpin()
			s, err = from.complete(s)
		}
		if err != nil && !errors.Is(err, ErrNotFound) {
			return Info{}, err
		}
	}
	p, err := f.plan(cfg, s, from)
	if err != nil {
		return Info{}, err
	}
	if from == nil && len(s.Volumes) == 0 {
		p.Pool = stamp
	}
	return f.create(ctx, *p, timeout)
}

func (f *Fleet) create(ctx context.Context, p plan, timeout time.Duration) (Info, error) {
	timeout = cmp.Or(timeout, p.within(DefaultTimeout))
	if err := p.checkTimeout(timeout, 0); err != nil {
		return Info{}, err
	}
	e, err := f.admit(p, timeout)
	if err != nil {
		return Info{}, err
	}
	defer e.release()
	if e.box != nil {
		defer f.wakePools()
		if err = f.applyNetwork(e.box, p.Network); err != nil { // It died as it waited.
			f.warn(e, f.remove(e))
			p.Pool = ""
			return f.create(ctx, p, timeout)
		}
	} else {
		err = f.boot(ctx, e, p.spec)
	}
	if err == nil {
		err = f.update(e, func(r *record) {
			r.State, r.Settings, r.Pool, r.Started = stateRunning, p.Settings, "", time.Now()
			r.endIn(timeout)
		})
	}
	// A caller that has gone will never learn the id.
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		f.warn(e, f.remove(e))
		return Info{}, err
	}
	return e.info(), nil
}

// admit returns a sandbox from the pool, or else a new entry, with its turn.
func (f *Fleet) admit(p plan, timeout time.Duration) (*entry, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.checkRoom(p.max); err != nil {
		return nil, err
	}
	if len(f.entries) >= MaxStored {
		return nil, failf(ErrFull, "this host has %d sandboxes, which is the limit; kill some that are paused", MaxStored)
	}
	for _, e := range f.entries {
		if e.State == statePooled && e.Base == p.Base && e.Pool == p.Pool && e.checkTimeout(timeout, time.Since(e.Booted)) == nil && e.turn.TryAcquire(1) {
			e.State = stateStarting
			return e, nil
		}
	}
	if err := checkMemory(); err != nil {
		return nil, err
	}
	return f.add(p.record), nil
}

// add returns a new entry, with its turn. The caller holds f.mu.
func (f *Fleet) add(r record) *entry {
	e := newEntry(newID(idPrefix), r)
	e.turn.TryAcquire(1)
	f.entries[e.id] = e
	return e
}

// checkRoom is called with f.mu.
func (f *Fleet) checkRoom(limit int) error {
	running := 0
	for _, e := range f.entries {
		if e.State.hasVM() {
			running++
		}
	}
	if running >= limit {
		return failf(ErrFull, "this host runs %d sandboxes, which is its api.max_sandboxes; kill or pause one", limit)
	}
	return nil
}

func checkMemory() error {
	text, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return err
	}
	var kib int64
	_, rest, _ := strings.Cut(string(text), "MemAvailable:")
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		return fmt.Errorf("read /proc/meminfo: %w", err)
	}
	if kib<<10 < minFreeMemory {
		return failf(ErrFull, "this host has less than %d MiB of memory left; kill or pause a sandbox", minFreeMemory>>20)
	}
	return nil
}

// image goes on pulling if ctx ends, so that a later call finds the image there.
func (f *Fleet) image(ctx context.Context, ref string) (string, error) {
	select {
	case result := <-f.pulls.DoChan(ref, func() (any, error) { return f.EnsureImage(f.life, ref) }):
		return result.Val.(string), result.Err
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

// boot makes an entry's container, and starts it.
func (f *Fleet) boot(ctx context.Context, e *entry, spec manager.Spec) (err error) {
	if spec.Image, err = f.image(ctx, spec.Image); err != nil {
		return err
	}
	spec.Name = e.id
	if spec.Notes, err = json.Marshal(e.record); err != nil {
		return err
	}
	return f.start(ctx, e, func(ctx context.Context) (*manager.Sandbox, error) { return f.Manager.Create(ctx, spec) })
}

// start starts the container that prepare returns. The entry's rules are in force before any process runs.
func (f *Fleet) start(ctx context.Context, e *entry, prepare func(context.Context) (*manager.Sandbox, error)) error {
	if err := f.starts.Acquire(ctx, 1); err != nil {
		return err
	}
	defer f.starts.Release(1)
	err := f.leased(func(ctx context.Context) error {
		box, err := prepare(ctx)
		if err == nil {
			f.set(e, func() { e.box, e.Booted = box, time.Now() })
		}
		return err
	})
	if err != nil {
		return err
	}
	return e.box.StartWith(f.steady(), func() error { return f.applyNetwork(e.box, e.Network) })
}

func (f *Fleet) applyNetwork(box *manager.Sandbox, n Network) error {
	change, err := n.change()
	if err != nil {
		return err
	}
	return box.Box().Socket.Apply(change)
}

// complete adds to a request what the snapshot's sandbox had.
func (s *Snapshot) complete(own Settings) (Settings, error) {
	env := map[string]string{}
	maps.Copy(env, s.Settings.Env)
	maps.Copy(env, own.Env)
	own.Template, own.Env = s.ID, env
	paths := slices.Sorted(maps.Keys(s.Settings.Volumes))
	if len(own.Volumes) == 0 {
		own.Volumes = s.Settings.Volumes
	} else if !slices.Equal(slices.Sorted(maps.Keys(own.Volumes)), paths) {
		return own, failf(ErrInvalid, "a sandbox from a snapshot has volumes at the same paths as the one that was saved, which are %q", paths)
	}
	if n := own.Network; n.AllowOut == nil && n.DenyOut == nil && (n.Internet == nil || *n.Internet) {
		own.Network = s.Settings.Network
	}
	return own, nil
}
