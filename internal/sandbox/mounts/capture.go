package mounts

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/vmm/sparse"
)

// describeMounts has an entry for each of the guest's mounts, in their order.
func (p *Plan) describeMounts() (mounts []snapshot.Mount) {
	for i, m := range p.spec.Mounts {
		described := snapshot.Mount{Destination: m.Destination, Kind: snapshot.InGuest}
		if b := p.binds[i]; b != nil {
			described = b.describe()
		} else if p.sockets[m.Destination] != nil {
			described.Kind = snapshot.Socket
		}
		mounts = append(mounts, described)
	}
	return mounts
}

func (b *bind) describe() snapshot.Mount {
	m := snapshot.Mount{Destination: b.destination, Kind: snapshot.Provided, ReadOnly: b.readOnlyInGuest, Guarded: b.guarded != nil}
	if b.attachment != nil {
		m.Share = b.attachment.name
	}
	// What an engine provides for reading, such as a pod's token, is no more a fork's than its address is.
	// Nor is a volume of the API's, which sandboxes share.
	if b.origin != "" || b.IsDir && b.Writable() && !beneath.Within(b.named, paths.Volumes) || b.isSaved() {
		m.Kind = snapshot.Saved
	}
	if !b.IsDir {
		m.File = filepath.Base(b.realPath())
		m.ReadOnly = m.ReadOnly || !m.Guarded && !b.Writable()
	}
	return m
}

// Describe adds the container's mounts to its description in a snapshot.
func (p *Plan) Describe(c *snapshot.Container) error {
	c.Scratch, c.Cache, c.Mounts = p.scratch, p.cache, p.describeMounts()
	c.Root = snapshot.Mount{Destination: "/", Kind: snapshot.Saved, Share: p.attachments[0].name, ReadOnly: p.spec.Root.Readonly}
	for _, m := range c.Mounts {
		if m.Kind == snapshot.Saved && m.File != "" && !m.Guarded && !m.ReadOnly {
			return fmt.Errorf("%s is a single file in raw mode, which a fork could not guard; mount its directory, or choose another mode", m.Destination)
		}
	}
	return nil
}

// Capture copies the files of a sandbox's containers into a snapshot.
type Capture struct {
	draft    *snapshot.Draft
	progress sparse.Progress
	heldDir  string
	mirrors  []*snapshot.Mirror
	// shares have been added. sources stay open for the mirrors.
	shares  []string
	sources []io.Closer
}

// NewCapture begins with no container.
func (s *Share) NewCapture(draft *snapshot.Draft, progress sparse.Progress) *Capture {
	return &Capture{draft: draft, progress: progress, heldDir: s.heldDir}
}

// Add adds a container, with what Describe has said of it. It copies nothing yet.
func (c *Capture) Add(p *Plan, described snapshot.Container) error {
	root, err := p.root.Dir()
	if err != nil {
		return err
	}
	c.sources = append(c.sources, root)
	if err := c.keep(c.draft.MirrorRoot(described.Root, root, c.progress)); err != nil {
		return err
	}
	for i, b := range p.binds {
		if m := described.Mounts[i]; m.Kind == snapshot.Saved && !slices.Contains(c.shares, m.Share) {
			c.shares = append(c.shares, m.Share)
			if err := c.addBind(b, m); err != nil {
				return err
			}
		}
	}
	return nil
}

// addBind keeps the host's files and the held writes apart, so that a fork's diff still has those.
func (c *Capture) addBind(b *bind, m snapshot.Mount) error {
	if err := c.addSource(b, m); err != nil || b.guarded == nil {
		return err
	}
	store, err := beneath.OpenDir(b.guarded.Dir(c.heldDir))
	if err != nil {
		return err
	}
	c.sources = append(c.sources, store)
	return c.keep(c.draft.MirrorHeld(m, store, c.progress))
}

// addSource works from a clone, which has just the mounts beneath it that the guest has.
func (c *Capture) addSource(b *bind, m snapshot.Mount) error {
	mount, err := b.CloneReadOnly()
	if err != nil {
		return err
	}
	c.sources = append(c.sources, mount)
	if !b.IsDir {
		return c.keep(c.draft.MirrorFile(m, mount, c.progress))
	}
	source, err := beneath.OpenDir(beneath.ProcPath(int(mount.Fd())))
	if err != nil {
		return err
	}
	c.sources = append(c.sources, source)
	hidden := func(string, uint32) bool { return false }
	if b.guarded != nil {
		hidden = protect.New(b.guarded.Settings, nil).IsHidden
	}
	return c.keep(c.draft.MirrorFiles(m, source, hidden, c.progress))
}

func (c *Capture) keep(m *snapshot.Mirror, err error) error {
	if err == nil {
		c.mirrors = append(c.mirrors, m)
	}
	return err
}

// Update copies what has changed since the last call.
func (c *Capture) Update(ctx context.Context) error {
	for _, m := range c.mirrors {
		if err := m.Update(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Close closes the sources.
func (c *Capture) Close() {
	for _, m := range c.mirrors {
		m.Close()
	}
	for _, source := range c.sources {
		source.Close()
	}
}
