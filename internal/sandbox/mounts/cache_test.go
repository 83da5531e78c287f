package mounts

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/semaphore"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/workspace/watch"
)

func TestNoInvalidationIsLost(t *testing.T) {
	c := &caches{stale: make(chan struct{}, 1), sending: semaphore.NewWeighted(1)}
	// sends has the guest give an answer to what is waiting.
	sends := func(want string, answer error) {
		t.Helper()
		got := ""
		_ = c.send(t.Context(), func(_ context.Context, mounts []*api.Invalidation) error {
			if got = fmt.Sprintf("%s", mounts[0].Paths); mounts[0].Caching != nil {
				got = fmt.Sprint("all, watched=", mounts[0].Caching.Watched)
			}
			return answer
		})
		if got != want {
			t.Errorf("sent %.100q, want %q", got, want)
		}
	}
	m := c.newMount(&api.MountCaching{})
	files, journal := m.forTree(false), m.forTree(true)
	m.place("/share/w")
	files.SetComplete(true)
	sends("", nil)
	journal.SetComplete(true)
	sends("all, watched=true", nil)

	files.Invalidate("a", watch.Entry, true)
	files.Invalidate("a", watch.Entry, true)
	files.Invalidate("b", watch.Listing, false)
	files.Invalidate("c", watch.Subtree, true)
	sends("[a b/. c/]", errors.New("no answer"))
	sends("all, watched=true", nil)
	sends("", nil)

	for i := range maxStaleBytes/100 + 1 {
		files.Invalidate(fmt.Sprint(i, strings.Repeat("x", 100)), watch.Entry, true)
	}
	sends("all, watched=true", nil)
	journal.Invalidate("journal", watch.Entry, true)
	sends("all, watched=true", nil)

	files.SetComplete(false)
	sends("all, watched=false", errors.New("no answer"))
	sends("all, watched=false", nil)
	files.Invalidate("a", watch.Entry, true)
	sends("", nil)

	files.SetComplete(true)
	sends("all, watched=true", guest.ErrUnknownRequest)
	files.Invalidate("a", watch.Entry, true)
	sends("", nil)
}
