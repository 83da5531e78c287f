package mounts

import (
	"errors"
	"fmt"
	"os"
	"path"

	"github.com/containerd/log"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/workspace/guard"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/internal/workspace/share"
	"github.com/agentbox/agentbox/internal/workspace/undo"
	"github.com/agentbox/agentbox/internal/workspace/watch"
	"github.com/agentbox/agentbox/policy"
)

// mountOf returns the detached mount by which the guest is to see a bind. It starts the guard, if
// there is to be one.
func (s *Share) mountOf(b *bind, cache *mountCache) (*os.File, *guard.Guard, error) {
	clone := b.Clone
	if b.isSaved() || b.guarded != nil && b.guarded.Mode == policy.Review {
		clone = b.CloneReadOnly // Then not even a fault in the guard can reach the host's files.
	}
	mount, err := clone()
	if err != nil || b.guarded == nil {
		return mount, nil, err
	}
	defer mount.Close()
	config := *b.guarded
	dir, err := held.Create(s.heldDir, config.Workspace)
	if err != nil {
		return nil, nil, fmt.Errorf("make a place for the held writes of %s: %w", b.realPath(), err)
	}
	store, err := share.CloneOwn(dir)
	if err != nil {
		return nil, nil, err
	}
	defer store.Close()
	lock, err := held.OpenLock(s.heldDir)
	if err != nil {
		return nil, nil, err
	}
	defer lock.Close()
	files := guard.Files{Workspace: mount, Store: store, Lock: lock}
	if config.MaxUndo > 0 {
		if files.Undo, err = s.undoStore(config); err != nil {
			return nil, nil, fmt.Errorf("make a place to keep the files of %s for undo: %w", b.realPath(), err)
		}
		defer files.Undo.Close()
	}
	config.Tips, config.Overrides = nil, cache != nil
	g, err := guard.Start(config, files, func(e guard.Event) {
		if e.Override {
			cache.invalidate(string(e.Path), watch.Entry, false)
		} else {
			s.logFile(config.Root, e)
		}
	})
	if err != nil {
		return nil, nil, err
	}
	s.workers.Go(func() {
		if err := g.Wait(); err != nil {
			s.guest.Stop(err) // The guest would carry on, and lose all that it writes.
		}
	})
	return g.Mount, g, nil
}

// undoStore returns a detached mount of a guard's store for undo.
func (s *Share) undoStore(c guard.Config) (*os.File, error) {
	if s.undoDir == "" {
		start, err := undo.Begin(undo.Dir(s.heldDir), c.MaxUndo)
		if err != nil {
			return nil, err
		}
		s.undoDir = start
	}
	dir, err := undo.Create(s.undoDir, undo.Workspace{Root: c.Root, File: c.File, Guest: c.Guest})
	if err != nil {
		return nil, err
	}
	return share.CloneOwn(dir)
}

// FlushGuards returns once all that the guards have seen so far is in the log.
func (s *Share) FlushGuards() (err error) {
	for _, a := range s.allAttachments() {
		if a.guard != nil {
			err = errors.Join(err, a.guard.Flush())
		}
	}
	return err
}

// CloseGuards returns once the held writes are in order, and all that the guards saw is in the log.
func (s *Share) CloseGuards() {
	for _, a := range s.allAttachments() {
		a.closeGuard()
	}
}

func (a *attachment) closeGuard() {
	if a.guard == nil {
		return
	}
	if err := a.guard.Close(); err != nil {
		log.L.Warn(err)
	}
}

func (s *Share) logFile(workspace string, e guard.Event) {
	name := string(e.Path)
	s.log(audit.Record{
		Source: audit.Host, Kind: audit.KindFile, Workspace: workspace, Path: path.Clean(name), Action: e.Action, Outcome: e.Outcome,
		Flagged: e.Outcome != audit.Read && e.Outcome != audit.Failed && (e.Protected || protect.Flagged(name)), Error: e.Error,
	})
}
