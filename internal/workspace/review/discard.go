package review

import (
	"fmt"
	"slices"

	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/plural"
)

// Loss is work that a discard would drop, and that a person may take to be safe elsewhere.
type Loss struct {
	// What is printable.
	What string
	// Unexpected says that the person has not named it, or that it is all that is left of one of the host's files.
	Unexpected bool
}

// Losses lists what is to be said of discarding the items.
func (w *Workspace) Losses() (losses []Loss) {
	named := map[*repository]bool{}
	for _, item := range Significant(w.Items) {
		named[item.partOf] = named[item.partOf] || !item.unnamed
		if item.partOf != nil || !item.Guest.Exists() || item.Guest.IsDir() {
			continue
		}
		name := escape.Text(item.Path)
		_, err := w.store.Host.Stat(string(item.From))
		switch {
		case item.From != nil && err != nil:
			losses = append(losses, Loss{fmt.Sprintf("%s, the only copy of what was %s", name, escape.Text(string(item.From))), true})
		case item.unnamed:
			losses = append(losses, Loss{name + ", which belongs with what you named", true})
		case item.obstacle != nil:
			losses = append(losses, Loss{What: fmt.Sprintf("the only copy of the guest's %s, which could not be applied", name)})
		}
	}
	for _, r := range w.repositories {
		commits := 0
		for _, list := range r.lists {
			commits += len(list.commits)
		}
		if commits > 0 {
			what := fmt.Sprintf("the only copy of %s in %s", plural.Count(commits, "commit"), escape.Text(r.dir))
			losses = append(losses, Loss{what, !named[r]})
		} else if len(r.refs) > 0 && !named[r] {
			losses = append(losses, Loss{fmt.Sprintf("the changes to %s in %s", plural.Count(len(r.refs), "ref"), escape.Text(r.dir)), true})
		}
	}
	return losses
}

// Discard drops the items, and with all, whatever else the store has but for hidden names.
func (w *Workspace) Discard(all bool) error {
	if err := w.store.Lock(); err != nil {
		return err
	}
	defer w.store.Unlock()
	if err := w.unlockAll(); err != nil {
		return err
	}
	if all && !w.Fork { // A fork also has what has been applied.
		return w.store.Discard(".")
	}
	for _, r := range w.repositories {
		if w.Fork {
			break
		}
		if err := w.store.DropGitData(r.dir); err != nil {
			return err
		}
	}
	for _, item := range slices.Backward(w.Items) {
		if err := w.store.Drop(item.Path); err != nil {
			return err
		}
	}
	return w.store.Sync()
}
