package agent

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/agentbox/agentbox/agent/api"
)

// freezeTimeout is how long processes have to come out of the kernel.
const freezeTimeout = 20 * time.Second

func (a *agent) allContainers() []*container {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.containers))
}

// Hold freezes every container, so that the guest can be saved.
func (a *agent) Hold(ctx context.Context, r *api.HoldRequest) (*empty, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, freezeTimeout, errors.New("a process is stuck in the kernel, and cannot be frozen"))
	defer cancel()
	if err := a.fileUsers.hold(ctx); err != nil {
		return nil, err
	}
	for _, c := range a.allContainers() {
		if err := c.cgroup.freeze(ctx); err != nil {
			return nil, err
		}
	}
	// A suspended sandbox can be killed without ever running again.
	warn("write out the cache", a.cache.Load().sync())
	if err := reportToCache(api.ShareDir, cacheReport{Kind: reportSaving}, nil); err != nil {
		return nil, err
	}
	// The host must find a path for each file that the guest remembers, both to save and to restore.
	dropInodes()
	if len(r.Knock) > 0 {
		a.port.resetToken.Store(&r.Knock)
	}
	return &empty{}, nil
}

// Release thaws what Hold froze.
func (a *agent) Release(_ context.Context, r *api.ReleaseRequest) (_ *empty, err error) {
	a.port.resetToken.Store(nil)
	defer a.fileUsers.release()
	// The host's reports of what has changed meanwhile would come only after the containers had run.
	err = errors.Join(catchUpClock(r.UnixNanos), reportToCache(api.ShareDir, cacheReport{Kind: reportAll}, nil))
	for _, c := range a.allContainers() {
		err = errors.Join(err, c.cgroup.thaw())
	}
	return &empty{}, err
}
