// Package fleet keeps the sandboxes that programs create from templates: their pools, time-outs, pauses, snapshots
// and volumes. It speaks no HTTP.
//
// Each sandbox's record is stored with its container, and written before a step that could not be undone. What is
// in memory is a copy, so the process can be killed at any moment: [Open] undoes or finishes what was under way.
//
// An entry's turn is taken before Fleet.mu, and nothing waits while it holds Fleet.mu.
package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
)

// Limits that no configuration changes.
const (
	// MaxStored bounds the sandboxes, paused ones included. It bounds the snapshots and the volumes too.
	MaxStored = 10000
	// MaxCalls bounds the calls that are under way in one sandbox.
	MaxCalls = 256
	// MaxTimeout bounds how far off a sandbox's end can be set.
	MaxTimeout = 30 * 24 * time.Hour
	// DefaultTimeout is for a call that gives none.
	DefaultTimeout = 5 * time.Minute
)

// The kinds of error, for errors.Is.
var (
	ErrNotFound = errors.New("not found")
	ErrInvalid  = errors.New("invalid")
	ErrConflict = errors.New("conflict")
	ErrFull     = errors.New("full")
	// ErrNotRunning is for work in a sandbox that is paused, or has ended.
	ErrNotRunning = errors.New("not running")
)

type kindError struct {
	error
	kind error
}

func (e kindError) Is(target error) bool { return target == e.kind }

func failf(kind error, format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), kind}
}

func noSandbox(id string) error {
	return failf(ErrNotFound, "there is no sandbox %.80q; it has been killed, or has timed out", id)
}

// Options are what a fleet needs of its host.
type Options struct {
	Manager *manager.Manager
	// Config is the absolute path of the host's configuration, or empty for the default. It is read anew for each sandbox.
	Config string
	// Deny has rules that every sandbox gets in its egress.deny.
	Deny []string
	// EnsureImage returns the full name of an image, once containerd has it.
	EnsureImage func(ctx context.Context, ref string) (string, error)
	// Warn is told of failures that have no caller.
	Warn func(error)
}

// Fleet is safe for concurrent use. Only one can be open for a namespace of containerd's.
type Fleet struct {
	Options
	unlock func()
	// life ends with Close, which waits for the workers.
	life    context.Context
	end     context.CancelFunc
	workers sync.WaitGroup
	// starts keeps a burst of new VMs from starving one another.
	starts *semaphore.Weighted
	pulls  singleflight.Group
	// refill has the pools looked at now.
	refill chan struct{}

	// storeMu is held to change which snapshots and volumes there are.
	storeMu sync.Mutex

	mu      sync.Mutex
	entries map[string]*entry
	// pinned counts the users of each snapshot that no record may name yet, or any more.
	pinned map[string]int
}

// entry is one sandbox.
type entry struct {
	id string
	// turn is held to change it.
	turn *semaphore.Weighted

	// These are written with both the turn and Fleet.mu. box is nil until the container exists.
	box *manager.Sandbox
	record
	// running ends when the sandbox stops running, and with it the calls in it.
	running context.Context
	stop    context.CancelCauseFunc

	// Fleet.mu guards these.
	calls                      int
	lastCall, checked, retryAt time.Time
}

func newEntry(id string, r record) *entry {
	e := &entry{id: id, turn: semaphore.NewWeighted(1), record: r}
	e.running, e.stop = context.WithCancelCause(context.Background())
	return e
}

// newID returns a word that can be part of a host name.
func newID(prefix string) string { return prefix + strings.ToLower(rand.Text()[:idLength]) }

const idPrefix, idLength = "api", 17

// IsID reports whether a word has the form of a sandbox's id.
func IsID(word string) bool {
	return strings.HasPrefix(word, idPrefix) && len(word) == len(idPrefix)+idLength
}

// Open takes over the sandboxes that an earlier fleet has left, and looks after them until Close.
func Open(ctx context.Context, o Options) (*Fleet, error) {
	f := &Fleet{
		Options: o, starts: semaphore.NewWeighted(int64(2 * runtime.NumCPU())), refill: make(chan struct{}, 1),
		entries: map[string]*entry{}, pinned: map[string]int{},
	}
	if _, err := f.loadConfig(); err != nil {
		return nil, err
	}
	// One that has just been killed may still have the lock.
	patient, cancel := context.WithTimeoutCause(ctx, 3*time.Second, fmt.Errorf(
		"the API is being served already for containerd's namespace %s; stop that service, or set CONTAINERD_NAMESPACE", o.Manager.Options().Namespace))
	defer cancel()
	var err error
	if f.unlock, err = o.Manager.Lock(patient, lockName); err != nil {
		return nil, err
	}
	f.life, f.end = context.WithCancel(o.Manager.Context(context.WithoutCancel(ctx)))
	if err := f.load(); err != nil {
		f.Close()
		return nil, err
	}
	f.workers.Go(f.watch)
	f.workers.Go(f.keepPools)
	return f, nil
}

const lockName = "agentbox-api"

// Close leaves the sandboxes as they are, but for the pools, which it empties. No call may be under way.
func (f *Fleet) Close() {
	f.end()
	f.workers.Wait()
	var removals sync.WaitGroup
	for _, e := range f.all() {
		if e.State == statePooled {
			removals.Go(func() { f.warn(e, f.remove(e)) })
		}
	}
	removals.Wait()
	f.unlock()
}

// steady is the context of a step that is finished once it is begun, whoever stops waiting.
func (f *Fleet) steady() context.Context { return context.WithoutCancel(f.life) }

func (f *Fleet) warn(e *entry, err error) {
	if err != nil {
		f.Warn(fmt.Errorf("%s: %w", e.id, err))
	}
}

func (f *Fleet) all() []*entry {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Values(f.entries))
}

// take returns a sandbox that is running or paused, with its turn, which the caller must release.
func (f *Fleet) take(ctx context.Context, id string) (*entry, error) {
	e, err := f.takeAsItIs(ctx, id)
	if err != nil {
		return nil, err
	}
	if err = f.settle(e); !e.State.isPublic() {
		err = noSandbox(id)
	}
	if err != nil {
		e.release()
		return nil, err
	}
	return e, nil
}

// takeAsItIs is take, but asks nothing of a sandbox, which may be stuck between two states.
func (f *Fleet) takeAsItIs(ctx context.Context, id string) (*entry, error) {
	f.mu.Lock()
	e := f.entries[id]
	f.mu.Unlock()
	if e == nil {
		return nil, noSandbox(id)
	}
	if err := e.turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	if !e.State.isPublic() {
		e.release()
		return nil, noSandbox(id)
	}
	return e, nil
}

func (e *entry) release() { e.turn.Release(1) }

// Get describes a sandbox.
func (f *Fleet) Get(ctx context.Context, id string) (Info, error) {
	e, err := f.take(ctx, id)
	if err != nil {
		return Info{}, err
	}
	defer e.release()
	return e.info(), nil
}

// List describes all sandboxes, in no order.
func (f *Fleet) List() (all []Info) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range f.entries {
		if e.State.isPublic() {
			all = append(all, e.info())
		}
	}
	return all
}

// Session is the use of a running sandbox by one call. It keeps the sandbox from being idle until Close.
type Session struct {
	inside.Sandbox
	// Env is for each command.
	Env map[string]string
	// Context is the call's. It also ends, with ErrNotRunning, if the sandbox is paused or killed.
	Context context.Context
	Close   func()
}

// Use resumes the sandbox if it was paused for being idle, or has AutoResume.
func (f *Fleet) Use(ctx context.Context, id string) (*Session, error) {
	if s, err := f.useRunning(ctx, id); s != nil || err != nil {
		return s, err
	}
	e, err := f.take(ctx, id)
	if errors.Is(err, ErrNotFound) {
		return nil, kindError{err, ErrNotRunning}
	} else if err != nil {
		return nil, err
	}
	defer e.release()
	switch {
	case e.State != statePaused:
	case e.Idle:
		err = f.resume(ctx, e, 0, e.Ends)
	case e.AutoResume:
		err = f.resume(ctx, e, e.within(max(e.Timeout, DefaultTimeout)), time.Time{})
	default:
		err = pausedError(id)
	}
	if err != nil {
		return nil, err
	}
	return f.useRunning(ctx, id)
}

func pausedError(id string) error {
	return failf(ErrNotRunning, "the sandbox %s is paused; connect to it to resume it", id)
}

// useRunning returns nothing unless the sandbox is running. It does not wait for the turn, so a call costs no more
// than its work.
func (f *Fleet) useRunning(ctx context.Context, id string) (*Session, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	e := f.entries[id]
	if e == nil || e.State != stateRunning || e.running.Err() != nil {
		return nil, nil
	}
	if e.calls >= MaxCalls {
		return nil, failf(ErrFull, "the sandbox has %d calls under way, which is the limit; wait for some, or disconnect from commands", MaxCalls)
	}
	e.calls++
	ctx, cancel := context.WithCancelCause(ctx)
	running := e.running
	detach := context.AfterFunc(running, func() { cancel(context.Cause(running)) })
	return &Session{Sandbox: inside.Sandbox{Socket: e.box.Box().Socket}, Env: e.Env, Context: ctx, Close: sync.OnceFunc(func() {
		detach()
		cancel(nil)
		f.mu.Lock()
		defer f.mu.Unlock()
		e.calls--
		e.lastCall = time.Now()
	})}, nil
}
