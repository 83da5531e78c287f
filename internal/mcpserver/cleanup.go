package mcpserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/workspace/held"
)

const ownedSandbox, ownedSnapshot = "sandbox", "snapshot"

// CleanUp reads what a [Session] has made, and removes it all when owned ends. In a process of its own, it does so
// however the server has ended: clients commonly kill theirs.
func CleanUp(ctx context.Context, m *manager.Manager, owned io.Reader, notices io.Writer) error {
	text, err := io.ReadAll(owned)
	made := map[string][]string{}
	for line := range strings.Lines(string(text)) {
		kind, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		made[kind] = append(made[kind], name)
	}
	for _, key := range made[ownedSandbox] {
		box, failure := m.Find(ctx, strings.TrimSuffix(key, filepath.Ext(key)))
		if failure == nil && box.Box().Key == key {
			failure = run.Stop(ctx, m, box, 0)
			if n, _ := held.Count(box.Box().Held); n > 0 {
				fmt.Fprintf(notices, "agentbox: writes are held for review; run `agentbox diff %s`\n", box.Spec.Name)
			}
		}
		if !errors.Is(failure, manager.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	all, failure := snapshot.HostStore.List()
	err = errors.Join(err, failure)
	for _, s := range all {
		if slices.Contains(made[ownedSnapshot], s.Name) {
			_, failure := snapshot.HostStore.Remove(s.Name)
			err = errors.Join(err, failure)
		}
	}
	return err
}
