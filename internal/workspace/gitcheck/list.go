package gitcheck

import (
	"bytes"
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitindex"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
	"github.com/agentbox/agentbox/internal/workspace/gitrepo"
	"github.com/agentbox/agentbox/internal/workspace/protect"
)

// This file is for review. Where a check stops at the first entry that cannot reach the host, a listing goes on, so that
// a person can be shown them all. What has been listed counts as accepted.

// Finding is an entry of a commit or an index that cannot reach the host unreviewed.
type Finding struct {
	Name string
	Version
	// Hidden says that it would overwrite or reveal a hidden file. Otherwise it is protected content.
	Hidden bool
}

// NewCommit is one that the host's history does not have.
type NewCommit struct {
	ID       gitobject.ID
	Subject  string
	Findings []Finding
}

// entry judges what an index or a commit newly has at a path, or in a listing takes note of it.
func (c *Check) entry(name string, v Version) error {
	err := c.judgeEntry(name, v)
	if c.found == nil {
		return err
	}
	if errors.Is(err, ErrProtected) && c.checkTrackedIgnore(name, v) != nil {
		err = ErrHidden
	}
	if hidden := errors.Is(err, ErrHidden); hidden || errors.Is(err, ErrProtected) {
		*c.found = append(*c.found, Finding{name, v, hidden})
	} else if err != nil {
		return err
	}
	switch {
	case v == (Version{}) || v.Mode == modeGitlink || v.ID == c.format.Hash(gitobject.Blob, nil):
	case c.objects.Has(v.ID):
		c.listed[v.ID] = true
	case !c.borrowsObjects():
		return MissingError{v.ID}
	}
	return nil
}

// NewListing is NewRepository, for listings. It takes the format, since the host may not have the repository yet.
func NewListing(host, guest beneath.View, rules *protect.Rules, dir string, format gitobject.Format) *Repository {
	r := NewRepository(host, guest, rules, dir)
	r.format, r.listed = format, map[gitobject.ID]bool{}
	return r
}

// Listed returns the commits, tags and files that listings have found in the repository.
func (r *Repository) Listed() map[gitobject.ID]bool { return r.listed }

// borrowsObjects reports whether git finds objects elsewhere too: in another repository, or at a partial clone's remote.
func (c *Check) borrowsObjects() bool {
	if _, err := c.host.Stat(path.Join(c.dir, "objects/info/alternates")); err == nil {
		return true
	}
	packs, _ := c.guest.ReadDir(path.Join(c.dir, "objects/pack")) // There need not be any.
	return slices.ContainsFunc(packs, func(e beneath.Entry) bool { return path.Ext(e.Name) == ".promisor" })
}

func (c *Check) collect(judge func() error) (found []Finding, err error) {
	c.found = &found
	err = judge()
	c.found = nil
	slices.SortStableFunc(found, func(a, b Finding) int { return strings.Compare(a.Name, b.Name) })
	return found, err
}

// ListRefs takes what Refs does. It returns the commits that the file newly leads to and that have not been listed yet,
// starting from the tips. A tree that is named by itself, or by a tag, is listed as a commit would be.
func (c *Check) ListRefs(name string, before, now []byte) (commits []NewCommit, err error) {
	pending := c.namedBy(name, now)
	if name == shallowFile {
		pending = c.parentsOfDeepened(before, now)
	}
	slices.Reverse(pending)
	for len(pending) > 0 {
		id := pending[len(pending)-1]
		pending = pending[:len(pending)-1]
		if c.objects.Has(id) {
			c.listed[id] = true
		}
		if c.isKnown(id) {
			continue
		}
		listed, more, err := c.listObject(id)
		if err != nil {
			return commits, err
		}
		if listed != nil {
			commits = append(commits, *listed)
		}
		slices.Reverse(more) // The first parent comes first.
		c.accepted[id], pending = true, append(pending, more...)
	}
	return commits, c.Refs(name, before, now)
}

func (c *Check) parentsOfDeepened(before, now []byte) (parents []gitobject.ID) {
	still := setOf(c.namedBy(shallowFile, now))
	for _, id := range c.namedBy(shallowFile, before) {
		if !still[id] {
			content, _ := c.readAs(gitobject.Commit, id) // Refs reports what cannot be read.
			info, _ := gitobject.ParseCommit(c.format, content)
			parents = append(parents, info.Parents...)
		}
	}
	return parents
}

func (c *Check) listObject(id gitobject.ID) (listed *NewCommit, more []gitobject.ID, err error) {
	kind, content, err := c.read(id)
	isCommit := err == nil && kind == gitobject.Commit
	info, err := gitobject.ParseCommit(c.format, content)
	if isCommit && err == nil && c.inHistory(id, info.Time) {
		return nil, nil, nil
	}
	found, err := c.collect(func() (err error) {
		more, err = c.objectAlone(id)
		return err
	})
	switch {
	case isCommit:
		if len(more) == 0 { // The guest may call a commit shallow that a fetch would bring with its parents.
			more = slices.DeleteFunc(info.Parents, func(parent gitobject.ID) bool { return !c.objects.Has(parent) })
		}
		_, message, _ := bytes.Cut(content, []byte("\n\n"))
		subject, _, _ := bytes.Cut(message, []byte("\n"))
		listed = &NewCommit{id, string(subject[:min(len(subject), maxSubject)]), found}
	case len(found) > 0:
		listed = &NewCommit{id, "(a tree)", found}
	}
	return listed, more, err
}

const maxSubject = 1024

// ListIndex returns the findings of an index that is to replace the host's, and the paths at which the two differ.
func (c *Check) ListIndex(now *gitindex.Index) (found []Finding, changed []string, err error) {
	before, err := c.hostIndex(c.at.Dir)
	if err != nil {
		before = &gitindex.Index{} // Whatever is damaged may be replaced, but excuses nothing.
	}
	var added []gitindex.Entry
	for _, e := range now.Entries {
		if !indexHas(before, e.Name, Version{e.Mode, e.ID}) {
			added, changed = append(added, e), append(changed, e.Name)
		}
	}
	for _, e := range before.Entries {
		if !indexHas(now, e.Name, Version{e.Mode, e.ID}) {
			changed = append(changed, e.Name)
		}
	}
	for _, e := range now.ResolveUndo {
		if e.Mode != 0 && !slices.Contains(before.ResolveUndo, e) && !indexHas(before, e.Name, Version{e.Mode, e.ID}) {
			added = append(added, e)
		}
	}
	found, err = c.collect(func() error {
		for _, e := range added {
			var earlier []Version
			v := Version{e.Mode, e.ID}
			if v.isTree() {
				earlier = c.headVersions(e.Name)
			}
			if err := c.tree(e.Name, v, earlier); err != nil {
				return err
			}
		}
		return now.CheckTrees()
	})
	return found, slices.Compact(slices.Sorted(slices.Values(changed))), err
}

var anyID = lazyregexp.New(`(?i)[0-9a-f]{40,}`)

// NamesOnlyListed reports whether the new lines of a text lead to no finding that has not been listed.
func (c *Check) NamesOnlyListed(before, now []byte) bool {
	had := map[string]bool{strings.Repeat("0", 2*int(c.format)): true}
	for _, word := range anyID.FindAll(before, -1) {
		had[string(word)] = true
	}
	for _, word := range anyID.FindAll(now, -1) {
		id, ok := gitobject.ParseID(string(word[:min(len(word), 2*int(c.format))]))
		if !had[string(word)] && (!ok || c.object(id) != nil) {
			return false
		}
	}
	return true
}

// MatchesHead reports whether an index has just what one side's HEAD has.
func (c *Check) MatchesHead(side beneath.View, index *gitindex.Index) bool {
	id, _ := gitobject.ParseID(gitrepo.ReadRefs(side, c.dir)[strings.TrimPrefix(path.Join(c.at.Dir, "HEAD"), c.dir+"/")])
	if id == "" {
		return len(index.Entries) == 0
	}
	head, err := c.treeOf(id)
	if err != nil {
		return false
	}
	count := 0
	var matches func(name string, v Version) bool
	matches = func(name string, v Version) bool {
		if indexHas(index, name, v) {
			count++
			return true
		}
		entries, err := c.entriesOf(v)
		return v.isTree() && err == nil && len(name) < unix.PathMax &&
			!slices.ContainsFunc(entries, func(e gitobject.Entry) bool { return !matches(path.Join(name, e.Name), Version{e.Mode, e.ID}) })
	}
	return matches("", head) && count == len(index.Entries)
}
