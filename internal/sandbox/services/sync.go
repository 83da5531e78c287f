// Package services has what the host does for a guest in the background. Each function runs until the VM stops.
package services

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/workspace/watch"
)

const (
	networkInterval = time.Second
	shareInterval   = 250 * time.Millisecond
	clockInterval   = 5 * time.Second
	// shareWork is how much CPU time the share's server uses before the guest is told to count its inodes.
	shareWork    = 10 * time.Millisecond
	editsPerCall = 256
	// invalidationGap keeps a host that is writing all the time from keeping the guest busy.
	invalidationGap = 10 * time.Millisecond
)

// SyncLoop keeps the guest's network and clock like the host's, and its inodes in check.
func SyncLoop(s *sandbox.Sandbox, g *guest.Guest, syncNetwork func(context.Context) error) {
	network, clock, share := time.Tick(networkInterval), time.Tick(clockInterval), time.Tick(shareInterval)
	var checkedAt time.Duration
	for {
		select {
		case <-g.Life().Done():
			return
		case <-network:
			_ = background(s, g, "update the guest's network", syncNetwork)
		case <-clock:
			_ = background(s, g, "set the guest's clock", g.SyncClock)
		case <-share:
			if _, work := g.CPUTime(); (work - checkedAt).Abs() > shareWork {
				checkedAt = work
				if errors.Is(background(s, g, "have the guest count its inodes", g.CheckInodes), guest.ErrUnknownRequest) {
					share = nil
				}
			}
		}
	}
}

// InvalidateCache calls invalidate each time that the guest's cache of shared files is stale.
func InvalidateCache(s *sandbox.Sandbox, g *guest.Guest, stale <-chan struct{}, invalidate func(context.Context) error) {
	for {
		select {
		case <-g.Life().Done():
			return
		case <-stale:
			_ = background(s, g, "invalidate the guest's cache", invalidate) // What fails is still stale.
			time.Sleep(invalidationGap)
		}
	}
}

// AnnounceEdits tells the guest of the host's changes to shared files. invalidate goes first, since watchers will read them.
func AnnounceEdits(s *sandbox.Sandbox, g *guest.Guest, edits <-chan []watch.Change, invalidate func(context.Context) error) {
	for {
		select {
		case <-g.Life().Done():
			return
		case batch := <-edits:
			for part := range slices.Chunk(batch, editsPerCall) {
				changes := make([]*api.FileChange, len(part))
				for i, change := range part {
					changes[i] = &api.FileChange{Path: []byte(change.Path), Mask: change.Mask}
				}
				_ = background(s, g, "tell the guest of the host's edits", func(ctx context.Context) error {
					return errors.Join(invalidate(ctx), g.AnnounceChanges(ctx, changes))
				})
			}
		}
	}
}

// background makes a request for which nobody is waiting, and so logs a failure.
func background(s *sandbox.Sandbox, g *guest.Guest, what string, request func(context.Context) error) error {
	life := g.Life()
	err := s.Background(life, func() error { return request(life) })
	if err != nil && life.Err() == nil {
		log.L.WithError(err).Debug("could not " + what)
	}
	return err
}
