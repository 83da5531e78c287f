package inbox

import (
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/workspace/held"
)

// Write is a held write, or all that is held of a repository's refs and index.
type Write struct {
	// Path is the host's, as apply and discard take it. It is the guest's own text.
	Path string
	// Kind is "add", "modify", "delete" or "git".
	Kind string
}

// HeldWrites lists what a sandbox holds in the workspaces that still exist. It need not be running.
func HeldWrites(b boxes.Box) (all []Write, err error) {
	dirs, err := held.List(b.Held)
	for _, dir := range dirs {
		writes, failure := heldIn(dir)
		if failure != nil && !errors.Is(failure, held.ErrNoWorkspace) {
			err = errors.Join(err, fmt.Errorf("%s: %w", b, failure))
		}
		all = append(all, writes...)
	}
	return all, err
}

func heldIn(dir string) (all []Write, err error) {
	store, workspace, err := held.OpenPath(dir)
	if err != nil {
		return nil, err
	}
	defer store.Close()
	changes, err := store.Changes()
	var repositories []string
	for _, c := range held.Significant(changes) {
		w := Write{path.Join(workspace.Root, c.Path), "modify"}
		switch {
		case slices.Contains(repositories, c.Repository):
			continue
		case c.Repository != "":
			w, repositories = Write{path.Join(workspace.Root, c.Repository, "refs"), "git"}, append(repositories, c.Repository)
		case !c.Host.Exists():
			w.Kind = "add"
		case !c.Guest.Exists():
			w.Kind = "delete"
		}
		all = append(all, w)
	}
	return all, err
}
