package review

import (
	"cmp"
	"fmt"
	"path"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/patch"
)

// A unit is items that are applied together or not at all: a repository's data with the files that its index changes,
// the two ends of a rename, or a file and the directory that it takes the place of.

// findRenames goes by the guard's record, or else by content that has gone from one path and come to one other.
func (w *Workspace) findRenames() {
	removed, added := map[string][]*Item{}, map[string][]*Item{}
	for i := range w.Items {
		item := &w.Items[i]
		source := w.item(string(item.From))
		switch {
		case item.Repository != "":
		case item.Guest.Exists() && source != nil && source != item:
			item.renamedFrom = source.Path
		case item.Guest.Exists():
			added[item.Guest.Sum] = append(added[item.Guest.Sum], item)
		default:
			removed[item.Base.Sum] = append(removed[item.Base.Sum], item)
		}
	}
	for sum, sources := range removed {
		if sum != "" && sum != held.StateFor(0, nil).Sum && len(sources) == 1 && len(added[sum]) == 1 {
			added[sum][0].renamedFrom = sources[0].Path
		}
	}
}

// sets is a union-find over paths.
type sets map[string]string

func (s sets) find(name string) string {
	for s[name] != "" {
		s[name] = cmp.Or(s[s[name]], s[name])
		name = s[name]
	}
	return name
}

func (s sets) join(a, b string) {
	if a, b = s.find(a), s.find(b); a != b {
		s[a] = b
	}
}

// key is no item's path.
func (r *repository) key() string { return "/" + r.dir }

func replacesKind(item *Item) bool {
	return item.Base.Exists() && item.Guest.Exists() && item.Base.IsDir() != item.Guest.IsDir()
}

// joinFiles joins the items that belong together whatever becomes of the repositories.
func (w *Workspace) joinFiles() sets {
	s := sets{}
	for _, item := range w.Items {
		if item.partOf != nil {
			s.join(item.Path, item.partOf.key())
		}
		if item.renamedFrom != "" {
			s.join(item.Path, item.renamedFrom)
		}
		for dir := path.Dir(item.Path); dir != "."; dir = path.Dir(dir) {
			if above := w.item(dir); above != nil && replacesKind(above) {
				s.join(item.Path, dir)
			}
		}
	}
	return s
}

// joinTracked adds to joinFiles what the repositories' data depends on.
func (w *Workspace) joinTracked(s sets, repositories []*repository) {
	chosen := map[*repository]bool{}
	for _, r := range repositories {
		chosen[r] = true
		for _, other := range w.repositories {
			if beneath.Within(other.dir, path.Join(r.dir, "modules")) { // Its commits may name those of a submodule.
				chosen[other] = true
				s.join(other.key(), r.key())
			}
		}
	}
	for _, item := range w.Items {
		if chosen[item.trackedBy] {
			s.join(item.Path, item.trackedBy.key())
		}
	}
}

type unit struct {
	items        []*Item
	repositories []*repository
}

// units returns them in the order of their first paths.
func (w *Workspace) units() (all []*unit) {
	s, byKey := w.joinFiles(), map[string]*unit{}
	w.joinTracked(s, w.repositories)
	for i := range w.Items {
		key := s.find(w.Items[i].Path)
		if byKey[key] == nil {
			byKey[key] = &unit{}
			all = append(all, byKey[key])
		}
		byKey[key].items = append(byKey[key].items, &w.Items[i])
	}
	for _, r := range w.repositories {
		u := byKey[s.find(r.key())]
		u.repositories = append(u.repositories, r)
	}
	return all
}

// AllowUnseen lets protected content be applied although it is too large to show.
func (w *Workspace) AllowUnseen() {
	w.allowUnseen = true
	w.settle()
}

func errUnseen(what string) error {
	return fmt.Errorf("%s is too large to show; pass --allow-unseen to accept it unread", what)
}

func (w *Workspace) obstacleOf(item *Item) error {
	if item.partOf != nil && item.partOf.obstacle != nil {
		return item.partOf.obstacle
	}
	if item.obstacle != nil || w.allowUnseen {
		return item.obstacle
	}
	if item.partOf != nil && item.partOf.unseen != "" {
		return errUnseen("git's " + item.partOf.unseen)
	}
	if item.Group == Held && item.Guest.Type() == unix.S_IFREG && isTooLarge(w.store.Tree, item.Path) {
		return errUnseen("it")
	}
	for _, s := range item.turnsOn {
		if isTooLarge(w.store.Host, s.name) {
			return errUnseen(s.name)
		}
	}
	return nil
}

func isTooLarge(side beneath.Dir, name string) bool {
	info, err := side.Stat(name)
	return err == nil && info.Size > patch.MaxSize
}

// settle gives each item its Conflict.
func (w *Workspace) settle() {
	for _, u := range w.units() {
		var shared error
		for _, item := range u.items {
			item.Conflict = w.obstacleOf(item)
			if item.Conflict != nil && shared == nil {
				shared = fmt.Errorf("it belongs with %s: %w", item.label(), item.Conflict)
			}
		}
		for _, item := range u.items {
			item.Conflict = cmp.Or(item.Conflict, shared)
		}
	}
}

// label names an item, or all of the repository that it is part of.
func (i *Item) label() string {
	if i.partOf != nil && (i.Group == GitData || i.partOf.obstacle != nil) {
		return "git's data in " + i.partOf.dir
	}
	return i.Path
}
