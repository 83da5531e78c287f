package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/util/atomicfile"
	"github.com/agentbox/agentbox/policy"
)

// MaxForks bounds the forks of one call.
const MaxForks = 20

// storedName matches the fleet's own among the host's snapshots.
var storedName = regexp.MustCompile(fmt.Sprintf(`^api\.[a-z2-7]{%d}$`, idLength))

func newStoredName() string { return newID("api.") }

// Snapshot is a saved sandbox, which serves as a template.
type Snapshot struct {
	Version int `json:"v"`
	// ID is the name that it was given, or else a random one.
	ID      string    `json:"id"`
	Named   bool      `json:"named,omitempty"`
	Created time.Time `json:"created"`
	// Stored is its name among the host's snapshots.
	Stored string `json:"stored"`

	// The rest is of the sandbox that was saved.
	Sandbox  string   `json:"sandbox"`
	Base     string   `json:"base"`
	Image    string   `json:"image"`
	User     string   `json:"user,omitempty"`
	Machine  Machine  `json:"machine"`
	Settings Settings `json:"settings"`
}

func (e *entry) snapshot(stored string) *Snapshot {
	return &Snapshot{
		Version: recordVersion, Created: time.Now(), Stored: stored,
		Sandbox: e.id, Base: e.Base, Image: e.box.Spec.Image, User: e.box.Spec.User, Machine: e.Machine, Settings: e.Settings,
	}
}

func (f *Fleet) snapshotDir() string {
	return filepath.Join(paths.State, "api", f.Manager.Options().Namespace)
}

// snapshotPath accepts the tag that E2B adds to an id.
func (f *Fleet) snapshotPath(id string) (string, error) {
	id, err := policy.ParseSnapshotName(strings.TrimSuffix(id, ":default"))
	return filepath.Join(f.snapshotDir(), id+".json"), err
}

func readSnapshot(path string) (*Snapshot, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{}
	if json.Unmarshal(data, s) != nil || s.Version != recordVersion {
		return nil, fmt.Errorf("%s is damaged, or is of a later agentbox; upgrade, or remove it", path)
	}
	return s, nil
}

// findSnapshot is called with f.storeMu.
func (f *Fleet) findSnapshot(id string) (s *Snapshot, path string, err error) {
	path, invalid := f.snapshotPath(id)
	if invalid == nil {
		s, err = readSnapshot(path)
	}
	if invalid != nil || errors.Is(err, fs.ErrNotExist) {
		err = failf(ErrNotFound, "there is no snapshot %.80q", id)
	}
	return s, path, err
}

func (f *Fleet) openSnapshot(id string) (s *Snapshot, unpin func(), err error) {
	f.storeMu.Lock()
	defer f.storeMu.Unlock()
	if s, _, err = f.findSnapshot(id); err != nil {
		return nil, nil, err
	}
	return s, f.pin(s.Stored), nil
}

// Snapshots lists them, in no order.
func (f *Fleet) Snapshots() (all []*Snapshot, err error) {
	files, err := filepath.Glob(filepath.Join(f.snapshotDir(), "[^.]*.json"))
	for _, path := range files {
		s, err := readSnapshot(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		all = append(all, s)
	}
	return all, err
}

// save saves a sandbox, or returns the snapshot that has a paused one. That stays until unpin.
func (f *Fleet) save(ctx context.Context, id string) (s *Snapshot, unpin func(), err error) {
	e, err := f.take(ctx, id)
	if err != nil {
		return nil, nil, err
	}
	defer e.release()
	s = e.snapshot(cmp.Or(e.Snapshot, newStoredName()))
	unpin = f.pin(s.Stored)
	if e.State == stateRunning {
		if _, err := e.box.Box().Socket.Save(s.Stored, func(control.Progress) {}); err != nil {
			unpin()
			return nil, nil, err
		}
	}
	return s, unpin, nil
}

// Save saves a sandbox, which carries on. A snapshot that has the name already is replaced.
func (f *Fleet) Save(ctx context.Context, id, name string) (*Snapshot, error) {
	path, err := f.snapshotPath(cmp.Or(name, newID("snap")))
	if err != nil {
		return nil, kindError{err, ErrInvalid}
	}
	own := strings.TrimSuffix(filepath.Base(path), ".json")
	cfg, err := f.loadConfig()
	if err != nil {
		return nil, err
	}
	if _, taken := cfg.Template(own); taken {
		return nil, failf(ErrConflict, "%s is a template of the host's; give the snapshot another name", own)
	}
	if all, _ := os.ReadDir(f.snapshotDir()); len(all) >= MaxStored {
		return nil, failf(ErrFull, "this host has %d snapshots, which is the limit; delete some", MaxStored)
	}
	s, unpin, err := f.save(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unpin()
	s.ID, s.Named = own, name != ""
	data, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}

	f.storeMu.Lock()
	old, _ := readSnapshot(path) // There need be none.
	if err = os.MkdirAll(f.snapshotDir(), 0o700); err == nil {
		err = atomicfile.Write(path, data, 0o600)
	}
	f.storeMu.Unlock()
	if err == nil && old != nil {
		err = f.dropStored(old.Stored)
	}
	return s, err
}

// DeleteSnapshot disturbs no sandbox that has started from it.
func (f *Fleet) DeleteSnapshot(id string) error {
	f.storeMu.Lock()
	s, path, err := f.findSnapshot(id)
	if err == nil {
		err = os.Remove(path)
	}
	f.storeMu.Unlock()
	if err == nil {
		return f.dropStored(s.Stored)
	}
	if cfg, _ := f.loadConfig(); cfg != nil {
		if _, isTemplate := cfg.Template(id); isTemplate {
			return failf(ErrInvalid, "%.80s is a template, which only the host's configuration can remove", id)
		}
	}
	return err
}

// Forked is the outcome of one fork.
type Forked struct {
	Info
	Err error
}

// Fork starts copies of a sandbox, all from one instant. Each can fail by itself.
func (f *Fleet) Fork(ctx context.Context, id string, count int, timeout time.Duration) ([]Forked, error) {
	if count < 1 || count > MaxForks {
		return nil, failf(ErrInvalid, "the count of forks is from 1 to %d", MaxForks)
	}
	cfg, err := f.loadConfig()
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	err = f.checkRoom(cfg.API.MaxSandboxes)
	f.mu.Unlock()
	if err != nil {
		return nil, err
	}
	s, unpin, err := f.save(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unpin()
	p, err := f.plan(cfg, s.Settings, s)
	if err == nil {
		err = p.checkTimeout(timeout, 0)
	}
	if err != nil {
		return nil, err
	}
	forks := make([]Forked, count)
	var starting sync.WaitGroup
	for i := range forks {
		starting.Go(func() { forks[i].Info, forks[i].Err = f.create(ctx, *p, timeout) })
	}
	starting.Wait()
	for _, fork := range forks {
		if ctx.Err() != nil && fork.Err == nil { // The caller will never learn its id.
			_ = f.Kill(f.steady(), fork.ID) // It times out otherwise.
		}
	}
	return forks, nil
}

// pin keeps one of the host's snapshots until unpin, which deletes it unless something else needs it.
func (f *Fleet) pin(stored string) (unpin func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pinned[stored]++
	return func() {
		f.mu.Lock()
		if f.pinned[stored]--; f.pinned[stored] == 0 {
			delete(f.pinned, stored)
		}
		f.mu.Unlock()
		if err := f.dropStored(stored); err != nil {
			f.Warn(err)
		}
	}
}

// dropStored deletes those of some of the host's snapshots that nothing needs.
func (f *Fleet) dropStored(names ...string) error {
	f.storeMu.Lock()
	defer f.storeMu.Unlock()
	needed := map[string]bool{"": true}
	f.mu.Lock()
	for _, e := range f.entries {
		needed[e.Snapshot] = true
	}
	names = slices.DeleteFunc(names, func(name string) bool { return needed[name] || f.pinned[name] > 0 })
	f.mu.Unlock()
	if len(names) == 0 {
		return nil
	}
	all, err := f.Snapshots()
	if err != nil {
		return err
	}
	for _, s := range all {
		needed[s.Stored] = true
	}
	for _, name := range names {
		if _, absent := os.Lstat(filepath.Join(string(snapshot.HostStore), name)); absent == nil && !needed[name] {
			_, failure := snapshot.HostStore.Remove(name)
			err = errors.Join(err, failure)
		}
	}
	return err
}

// sweep deletes the files that a killed fleet has left.
func (f *Fleet) sweep() {
	all, err := snapshot.HostStore.List()
	var own []string
	for _, s := range all {
		if storedName.MatchString(s.Name) && s.Origin.Namespace == f.Manager.Options().Namespace {
			own = append(own, s.Name)
		}
	}
	if err := errors.Join(err, f.dropStored(own...), f.sweepVolumes()); err != nil {
		f.Warn(err)
	}
}
