package mounts

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/workspace/watch"
)

// The guest keeps what it has read of a watched mount until it is told otherwise. This file collects what it has yet to be
// told. Nothing is dropped: too much to list, or a request that fails, becomes "anything in the mount may have changed".

const (
	// maxStaleBytes bounds the paths that wait, of all mounts together.
	maxStaleBytes = 512 << 10
	// lazyDelay gathers what only follows from the guest's own writes, and spaces the attempts after a failure.
	lazyDelay = 250 * time.Millisecond
	// guardCacheAge is well above the time for which the host's kernel keeps a guard's answers.
	guardCacheAge = 500 * time.Millisecond
)

// caches is what the guest has yet to hear about all of its mounts.
type caches struct {
	stale chan struct{}
	// sending keeps the requests in order.
	sending *semaphore.Weighted

	// mu guards the mounts too.
	mu sync.Mutex
	// dirty are the mounts that have something to tell, and size is the length of their paths.
	dirty map[*mountCache]bool
	size  int
	// timer is nil unless it is to signal stale.
	timer *time.Timer
	// unused says that the guest keeps nothing, since it comes from an older snapshot.
	unused bool
}

// mountCache is the guest's cache of one attachment. Its methods do nothing if it is nil.
type mountCache struct {
	all     *caches
	caching *api.MountCaching
	// inGuest is empty unless the guest has the mount.
	inGuest string
	// gaps counts the reasons for which a change could be missed.
	gaps int
	// mayKeep says that the guest may have been told that the mount is watched.
	mayKeep bool
	// reset says that anything may have changed. Otherwise paths says what has, as the protocol writes that.
	reset bool
	paths map[string]bool
}

func (c *caches) newMount(caching *api.MountCaching) *mountCache {
	return &mountCache{all: c, caching: caching}
}

// cacheFor returns nil for a single file, which is no mount of its own in the guest.
func (s *Share) cacheFor(b *bind) *mountCache {
	if !b.IsDir {
		return nil
	}
	caching := &api.MountCaching{}
	if g := b.guarded; g != nil {
		caching.Guarded, caching.LogsOpens, caching.MaxAgeMs = true, g.Reads, uint32(guardCacheAge.Milliseconds())
	}
	return s.caches.newMount(caching)
}

// Stale has a value when Invalidate is due.
func (s *Share) Stale() <-chan struct{} { return s.caches.stale }

// Invalidate tells the guest of the changes that have been noticed so far.
func (s *Share) Invalidate(ctx context.Context) error { return s.caches.send(ctx, s.guest.Invalidate) }

// Sync is Invalidate, for all changes that have been made so far.
func (s *Share) Sync(ctx context.Context) error {
	if w := s.edits.watcher.Load(); w != nil {
		w.Sync()
	}
	return s.Invalidate(ctx)
}

func (c *caches) send(ctx context.Context, request func(context.Context, []*api.Invalidation) error) error {
	if err := c.sending.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.sending.Release(1)
	mounts, news := c.take()
	if len(news) == 0 {
		return nil
	}
	// Were it given up, it might still arrive after the next one.
	err := request(context.WithoutCancel(ctx), news)
	if err == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unused = errors.Is(err, guest.ErrUnknownRequest); c.unused {
		return nil
	}
	for _, m := range mounts {
		m.mayKeep = true
		m.resetLocked(false)
	}
	return err
}

func (c *caches) take() (mounts []*mountCache, news []*api.Invalidation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for m := range c.dirty {
		one := &api.Invalidation{Mount: m.inGuest}
		if m.reset {
			one.Caching = proto.CloneOf(m.caching)
			one.Caching.Watched = m.gaps == 0
		}
		for _, path := range slices.Sorted(maps.Keys(m.paths)) {
			one.Paths = append(one.Paths, []byte(path))
		}
		if m.inGuest != "" && !c.unused && (m.mayKeep || m.gaps == 0) {
			mounts, news = append(mounts, m), append(news, one)
		}
		m.mayKeep, m.reset, m.paths = m.gaps == 0, false, nil
	}
	c.dirty, c.size = nil, 0
	return mounts, news
}

func (c *caches) signal() {
	select {
	case c.stale <- struct{}{}:
	default:
	}
}

func (m *mountCache) markLocked(urgent bool) {
	c := m.all
	if c.dirty == nil {
		c.dirty = map[*mountCache]bool{}
	}
	c.dirty[m] = true
	if urgent {
		c.signal()
	} else if c.timer == nil {
		c.timer = time.AfterFunc(lazyDelay, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.timer = nil
			c.signal()
		})
	}
}

func (m *mountCache) resetLocked(urgent bool) {
	for path := range m.paths {
		m.all.size -= len(path)
	}
	m.reset, m.paths = true, nil
	m.markLocked(urgent)
}

// change calls edit with the lock taken, and has the guest hear that anything may have changed.
func (m *mountCache) change(edit func()) {
	if m == nil {
		return
	}
	m.all.mu.Lock()
	defer m.all.mu.Unlock()
	edit()
	m.resetLocked(true)
}

// place says where the guest has the mount, once all that watches it is set up. Nothing is told of one that has no place.
func (m *mountCache) place(inGuest string) { m.change(func() { m.inGuest = inGuest }) }

// addGap has the guest go by timeouts.
func (m *mountCache) addGap() { m.change(func() { m.gaps++ }) }

func (m *mountCache) invalidate(name string, extent watch.Extent, urgent bool) {
	m.all.mu.Lock()
	defer m.all.mu.Unlock()
	path := name + map[watch.Extent]string{watch.Listing: "/.", watch.Subtree: "/"}[extent]
	switch {
	case m.gaps > 0: // The guest has been told, or is about to be, and will be again when the gaps close.
	case m.reset || m.paths[path]:
		m.markLocked(urgent)
	case name == "." && extent == watch.Subtree || m.all.size+len(path) > maxStaleBytes:
		m.resetLocked(urgent)
	default:
		if m.paths == nil {
			m.paths = map[string]bool{}
		}
		if name == "." {
			path = name
		}
		m.paths[path] = true
		m.all.size += len(path)
		m.markLocked(urgent)
	}
}

// treeCache implements [watch.Cache] for one of the trees that a mount's content depends on.
type treeCache struct {
	mount *mountCache
	// wholly has a change by others invalidate all of the mount.
	wholly   bool
	complete bool
}

// forTree returns the Cache of a tree. There is a gap until the watcher says that the tree is complete.
func (m *mountCache) forTree(wholly bool) watch.Cache {
	if m == nil {
		return nil
	}
	m.addGap()
	return &treeCache{mount: m, wholly: wholly}
}

func (t *treeCache) SetComplete(complete bool) {
	t.mount.change(func() {
		if complete && !t.complete {
			t.mount.gaps--
		} else if !complete && t.complete {
			t.mount.gaps++
		}
		t.complete = complete
	})
}

func (t *treeCache) Invalidate(name string, extent watch.Extent, byOthers bool) {
	if t.wholly && byOthers {
		name, extent = ".", watch.Subtree
	}
	t.mount.invalidate(name, extent, byOthers)
}
