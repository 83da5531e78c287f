package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/leases"

	"github.com/agentbox/agentbox/policy"
)

const (
	// label marks the fleet's containers.
	label         = "agentbox.api"
	recordVersion = 1
	leasePrefix   = "agentbox-api-"
)

// state is where a sandbox is in its life. [Fleet.settle] says what becomes of one that is found in each.
type state string

const (
	stateStarting state = "starting"
	// stateFilling is stateStarting for a pool.
	stateFilling state = "filling"
	statePooled  state = "pooled"
	stateRunning state = "running"
	// statePausing is frozen, and being saved. stateStopping has been saved, and may still have a VM.
	statePausing  state = "pausing"
	stateStopping state = "stopping"
	statePaused   state = "paused"
	stateResuming state = "resuming"
	stateRemoving state = "removing"
	// stateRemoved is never stored.
	stateRemoved state = "removed"
)

func (s state) isPaused() bool { return s == stateStopping || s == statePaused || s == stateResuming }
func (s state) isPublic() bool { return s == stateRunning || s == statePausing || s.isPaused() }

// hasVM reports whether the sandbox counts towards api.max_sandboxes.
func (s state) hasVM() bool {
	return s == stateStarting || s == stateRunning || s == statePausing || s == stateResuming
}

// Network is the egress that a program has asked for, in E2B's terms.
type Network struct {
	AllowOut []string `json:"allow_out,omitempty"`
	DenyOut  []string `json:"deny_out,omitempty"`
	// Internet, if false, adds all addresses to DenyOut. True allows nothing.
	Internet *bool `json:"internet,omitempty"`
}

func (n Network) change() (policy.Change, error) {
	if n.Internet != nil && !*n.Internet {
		n.DenyOut = append([]string{"0.0.0.0/0"}, n.DenyOut...)
	}
	c, err := policy.RequestEgress(n.AllowOut, n.DenyOut)
	if err != nil {
		return c, kindError{err, ErrInvalid}
	}
	return c, nil
}

// Settings are what a program chooses of a sandbox. A fork has the same. Their maps and lists are never changed in place.
type Settings struct {
	// Template is the name of one in the host's configuration, or the id of a snapshot.
	Template string            `json:"template"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Env      map[string]string `json:"env,omitempty"`
	Network  Network           `json:"network,omitzero"`
	// Volumes has the name of the volume for each path.
	Volumes map[string]string `json:"volumes,omitempty"`
	// AutoPause pauses it at its end, instead of killing it. AutoResume has any call resume it.
	AutoPause  bool `json:"auto_pause,omitempty"`
	AutoResume bool `json:"auto_resume,omitempty"`
}

// Machine is a VM's size.
type Machine struct {
	CPUs   int         `json:"cpus"`
	Memory policy.Size `json:"memory"`
	Disk   policy.Size `json:"disk"`
}

// record is all that the fleet knows of a sandbox.
type record struct {
	Version int   `json:"v"`
	State   state `json:"state"`
	Settings
	Machine Machine `json:"machine"`
	// Base is the template of the host's that it comes from, through any number of snapshots.
	Base string `json:"base"`
	// Pool tells the configuration that a pooled sandbox was made under from any other.
	Pool string `json:"pool,omitempty"`

	Started time.Time     `json:"started"`
	Ends    time.Time     `json:"ends,omitzero"`
	Timeout time.Duration `json:"timeout_ns,omitempty"`
	// Booted is when its VM last started, and TTL how long the shim lets that run.
	Booted      time.Time     `json:"booted,omitzero"`
	TTL         time.Duration `json:"ttl_ns,omitempty"`
	PauseAfter  time.Duration `json:"pause_after_ns,omitempty"`
	DeleteAfter time.Duration `json:"delete_after_ns,omitempty"`

	// Snapshot has a paused sandbox. Idle says that it was paused for being so, and keeps its end.
	Snapshot string    `json:"snapshot,omitempty"`
	Paused   time.Time `json:"paused,omitzero"`
	Idle     bool      `json:"idle,omitempty"`
}

// Info describes a sandbox.
type Info struct {
	ID string
	Settings
	Machine
	Paused        bool
	Started, Ends time.Time
}

func (e *entry) info() Info {
	return Info{ID: e.id, Settings: e.Settings, Machine: e.Machine, Paused: e.State.isPaused(), Started: e.Started, Ends: e.Ends}
}

// within shortens a time-out that nobody has asked for to what the sandbox can have.
func (r record) within(timeout time.Duration) time.Duration {
	if r.TTL > 0 {
		return min(timeout, r.TTL)
	}
	return timeout
}

// checkTimeout refuses one that the shim would cut short, if the VM had run for age.
func (r record) checkTimeout(timeout, age time.Duration) error {
	switch {
	case timeout < 0 || timeout > MaxTimeout:
		return failf(ErrInvalid, "a time-out is at most %d seconds, and not negative", int(MaxTimeout.Seconds()))
	case r.TTL > 0 && age+timeout > r.TTL:
		return failf(ErrInvalid, "this host stops the sandbox %s after it starts or resumes (ttl, or limits.max_ttl); ask for at most %d seconds",
			policy.FormatDuration(r.TTL), int(max(r.TTL-age, 0).Seconds()))
	}
	return nil
}

// endIn sets the end, for a VM that is running.
func (r *record) endIn(timeout time.Duration) {
	r.Timeout, r.Ends = timeout, time.Now().Add(timeout)
	// Early enough for a pause to be done before the shim stops it.
	if last := r.Booted.Add(r.TTL - min(r.TTL/10, time.Minute)); r.TTL > 0 && r.Ends.After(last) {
		r.Ends = last
	}
}

// update stores a change of the record, and then makes it in memory. The caller has the turn.
func (f *Fleet) update(e *entry, change func(*record)) error {
	r := e.record
	change(&r)
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	box, err := e.box.SetNotes(f.steady(), data)
	if err == nil {
		f.set(e, func() { e.box, e.record = box, r })
	}
	return err
}

// set changes an entry in memory. The caller has the turn.
func (f *Fleet) set(e *entry, change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	if e.State == stateRunning && e.running.Err() != nil {
		e.running, e.stop = context.WithCancelCause(context.Background())
	}
}

// load reads the records.
func (f *Fleet) load() error {
	boxes, err := f.Manager.List(f.life, map[string]string{label: ""})
	if err != nil {
		return err
	}
	for _, box := range boxes {
		var r record
		if err := json.Unmarshal(box.Spec.Notes, &r); err != nil || r.Version != recordVersion {
			return fmt.Errorf("the sandbox %s has a damaged record, or one of a later agentbox; upgrade, or run `agentbox rm -f %[1]s`", box.Spec.Name)
		}
		e := newEntry(box.Spec.Name, r)
		e.box, f.entries[e.id] = box, e
		// An update may have reached the shim, and not the record.
		if change, err := r.Network.change(); err == nil && r.State == stateRunning && box.Box().Socket.Running() {
			f.warn(e, box.Box().Socket.Apply(change))
		}
	}
	service := f.Manager.Client().LeasesService()
	all, err := service.List(f.life)
	for _, lease := range all {
		if strings.HasPrefix(lease.ID, leasePrefix) {
			err = errors.Join(err, service.Delete(f.life, lease, leases.SynchronousDelete))
		}
	}
	return err
}

// leased runs work under a lease that the next fleet can find, and so free at once what a killed one was making.
func (f *Fleet) leased(work func(context.Context) error) error {
	ctx, release, err := f.Manager.Client().WithLease(f.steady(), leases.WithID(newID(leasePrefix)), leases.WithExpiration(time.Hour))
	if err != nil {
		return fmt.Errorf("ask containerd for a lease: %w", err)
	}
	defer func() { _ = release(ctx) }() // It expires.
	return work(ctx)
}
