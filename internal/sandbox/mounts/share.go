package mounts

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/workspace/guard"
	"github.com/agentbox/agentbox/internal/workspace/watch"
)

// Share is what a VM's virtio-fs share holds, with the guards and the watcher of those mounts. The caller keeps
// the methods that take a plan from running at once.
type Share struct {
	guest   *guest.Guest
	heldDir string
	// undoDir has what this start keeps for undo. It is empty until a guard needs it.
	undoDir string
	log     func(audit.Record)
	edits   edits
	caches  caches
	workers sync.WaitGroup

	mu          sync.Mutex
	attachments []*attachment
}

// attachment is a mount in the share. The containers of a pod that mount a directory alike have one
// between them: only then are its sockets, locks, caches and events the same for all.
type attachment struct {
	// key is empty for one that is not to be shared. name is empty until it is in the share.
	key, name string
	users     int
	// mount is open from when the attachment is made until it is in the share.
	mount *os.File
	guard *guard.Guard
	// cache is nil for a mount whose files the guest keeps only by timeouts.
	cache *mountCache
	// source is nil until the mount is watched, and for a root file system. unwatch undoes the watching.
	source  *bind
	unwatch []func()
}

func (a *attachment) inGuest() string { return path.Join(api.ShareDir, a.name) }

// inGuest returns where the guest finds a bind that is in the share.
func (b *bind) inGuest() string {
	if b.guarded != nil {
		return path.Join(b.attachment.inGuest(), b.guarded.File)
	}
	return b.attachment.inGuest()
}

// NewShare returns an empty share, whose guards keep their held writes in heldDir.
func NewShare(g *guest.Guest, heldDir string, log func(audit.Record)) *Share {
	return &Share{
		guest: g, heldDir: heldDir, log: log, edits: edits{queue: make(chan []watch.Change, maxEditBatches)},
		caches: caches{stale: make(chan struct{}, 1), sending: semaphore.NewWeighted(1)},
	}
}

// Prepare makes a container's mounts and starts its guards, which need not wait for the guest.
func (s *Share) Prepare(p *Plan) error { return s.prepare(p, p.sharingKey) }

// sharingKey is equal for binds that can share an attachment.
func (p *Plan) sharingKey(index int) (string, error) {
	b := p.binds[index]
	if !b.IsDir || slices.ContainsFunc(p.covers, func(c cover) bool { return c.outer == index }) {
		return "", nil
	}
	info, err := b.Stat()
	key := []any{info.ID(), b.Writable(), b.Recursive()}
	if g := b.guarded; g != nil {
		key = append(key, g.Path(), g.Guest, g.Scratch, g.Hide, g.Protect, g.HiddenPaths, g.LockedPaths)
	}
	text, _ := json.Marshal(key) // It has nothing that could fail to encode.
	return string(text), err
}

func (s *Share) prepare(p *Plan, keyOf func(index int) (string, error)) (err error) {
	root := &attachment{cache: s.caches.newMount(&api.MountCaching{Private: true})}
	if root.mount, err = p.root.Clone(); err != nil {
		return err
	}
	s.use(p, root)
	for i, b := range p.binds {
		key, err := keyOf(i)
		if err != nil {
			return err
		}
		if b.attachment, err = s.attachmentFor(b, key); err != nil {
			return err
		}
		s.use(p, b.attachment)
	}
	return nil
}

func (s *Share) attachmentFor(b *bind, key string) (a *attachment, err error) {
	for _, a := range s.allAttachments() {
		if key != "" && a.key == key {
			return a, nil
		}
	}
	a = &attachment{key: key, cache: s.cacheFor(b)}
	a.mount, a.guard, err = s.mountOf(b, a.cache)
	return a, err
}

func (s *Share) use(p *Plan, a *attachment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a.users++
	if a.users == 1 {
		s.attachments = append(s.attachments, a)
	}
	p.attachments = append(p.attachments, a)
}

func (s *Share) allAttachments() []*attachment {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.attachments)
}

// Attach puts the prepared mounts of the container with the given number in the share of a guest that is ready.
func (s *Share) Attach(p *Plan, container uint32) error {
	root := p.attachments[0]
	if err := s.attach(root, fmt.Sprint(container, "-root")); err != nil {
		return err
	}
	p.spec.Root.Path = root.inGuest()
	for i, b := range p.binds {
		a := b.attachment
		if err := s.attach(a, fmt.Sprintf("%d-%d", container, i)); err != nil {
			return err
		}
		if b.guarded == nil && b.origin != "" {
			s.log(audit.Record{Source: audit.Host, Kind: audit.KindMount, Workspace: b.origin})
		}
		p.spec.Mounts[i].Source = b.inGuest()
	}
	return s.applyCovers(p)
}

// attach puts a mount in the share, unless it is there. A name is never used twice, so nothing that the
// guest has cached can be stale.
func (s *Share) attach(a *attachment, name string) error {
	if a.name != "" {
		return nil
	}
	if err := s.guest.Attach(name, a.mount); err != nil {
		return err
	}
	a.name = name
	return a.mount.Close()
}

func (s *Share) applyCovers(p *Plan) error {
	for _, cover := range p.covers {
		outer := p.binds[cover.outer]
		if outer.guarded != nil {
			continue
		}
		mount, err := p.binds[cover.inner].Clone()
		if err != nil {
			return err
		}
		err = s.guest.Cover(outer.attachment.name, cover.path, mount)
		mount.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// Restore takes the place of Prepare and Attach for a container in a snapshot. It restores the root file system and
// the held writes, and prepares the mounts under the names that the guest knows them by.
func (s *Share) Restore(ctx context.Context, p *Plan, from *snapshot.Snapshot, saved *snapshot.Container) error {
	root, err := p.root.Dir()
	if err != nil {
		return err
	}
	defer root.Close()
	if err := from.RestoreRoot(ctx, saved.Root, root); err != nil {
		return fmt.Errorf("restore the root file system: %w", err)
	}
	for _, b := range p.binds {
		if b.guarded == nil {
			continue
		}
		if err := from.RestoreHeld(ctx, *b.saved, b.guarded.Dir(s.heldDir)); err != nil {
			return fmt.Errorf("restore the held writes of %s: %w", b.destination, err)
		}
	}
	if err := s.prepare(p, func(index int) (string, error) { return p.binds[index].saved.Share, nil }); err != nil {
		return err
	}
	p.attachments[0].name = saved.Root.Share
	for _, b := range p.binds {
		b.attachment.name = b.saved.Share
	}
	return nil
}

// Restored returns the mounts that Restore has prepared, by their names. The caller may close them once the VM has them.
func (s *Share) Restored() map[string]*os.File {
	mounts := map[string]*os.File{}
	for _, a := range s.allAttachments() {
		mounts[a.name] = a.mount
	}
	return mounts
}

// Detach takes away those of a container's mounts that no other uses.
func (s *Share) Detach(p *Plan) (err error) {
	for _, a := range p.attachments {
		a.users--
		if a.users > 0 {
			continue
		}
		s.mu.Lock()
		s.attachments = slices.DeleteFunc(s.attachments, func(other *attachment) bool { return other == a })
		s.mu.Unlock()
		a.stopWatching()
		a.mount.Close()
		if a.name != "" {
			err = errors.Join(err, s.guest.Detach(a.name))
		}
		a.closeGuard()
	}
	p.attachments = nil
	return err
}

// Close ends the watcher and the guards. Detach may still follow.
func (s *Share) Close() {
	s.edits.close()
	for _, a := range s.allAttachments() {
		a.stopWatching()
	}
	s.CloseGuards()
	s.workers.Wait()
}
