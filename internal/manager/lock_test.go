package manager

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func TestALockHasOneHolderAndLeavesNoFile(t *testing.T) {
	path := t.TempDir() + "/lock"
	var holders atomic.Int32
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			for range 10 {
				unlock, err := lockFile(t.Context(), path)
				if err != nil {
					t.Error(err)
					return
				}
				if holders.Add(1) != 1 {
					t.Error("two hold the lock")
				}
				time.Sleep(time.Millisecond)
				holders.Add(-1)
				unlock()
			}
		})
	}
	all.Wait()
	if _, err := os.Stat(path); err == nil {
		t.Error("the file is left")
	}

	unlock, err := lockFile(t.Context(), path)
	check(t, err)
	defer unlock()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := lockFile(ctx, path); !errors.Is(err, context.Canceled) {
		t.Errorf("a wait that is given up on gives %v", err)
	}
}
