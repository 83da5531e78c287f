package review

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitcheck"
	"github.com/agentbox/agentbox/internal/workspace/gitindex"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
	"github.com/agentbox/agentbox/internal/workspace/gitrepo"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/patch"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/policy"
)

// listing is one pass over what a repository would bring.
type listing struct {
	*Workspace
	r       *repository
	history *gitcheck.Repository
	checks  map[string]*gitcheck.Check
	// found has the findings so far.
	found map[gitcheck.Finding]bool
}

func (l *listing) check(gitDir string) *gitcheck.Check {
	if l.checks[gitDir] == nil {
		l.checks[gitDir] = l.history.Begin(protect.GitPath{Dir: gitDir, Common: l.r.dir})
		l.checks[gitDir].InView = true
	}
	return l.checks[gitDir]
}

// locate returns the git directory of a file's worktree, and the file's path in that.
func (r *repository) locate(name string) (gitDir, inside string) {
	inside = strings.TrimPrefix(name, r.dir+"/")
	if parts := strings.SplitN(inside, "/", 3); len(parts) == 3 && parts[0] == "worktrees" {
		return path.Join(r.dir, parts[0], parts[1]), parts[2]
	}
	return r.dir, inside
}

func (w *Workspace) readRepository(r *repository) (err error) {
	l := &listing{Workspace: w, r: r, checks: map[string]*gitcheck.Check{}, found: map[gitcheck.Finding]bool{}}
	l.history = gitcheck.NewListing(w.store.Host, w.filesOf(r), w.classes(), r.dir, w.formatOf(r))
	defer func() {
		for _, check := range l.checks {
			check.Close()
		}
	}()
	_, noReftable := w.store.Host.Stat(path.Join(r.dir, "reftable"))
	r.worktree, r.refs, r.unreadable = l.check(r.dir).Worktree(), w.guestRefs(r), noReftable == nil
	for _, ref := range r.refs { // Branches come first.
		err = cmp.Or(err, l.readRef(ref))
	}
	// An index lists only what no commit has, and a note may name only what has been listed.
	var state, indexes, notes []*Item
	for i := range w.Items {
		item := &w.Items[i]
		part := held.GitPartOf(strings.TrimPrefix(item.Path, r.dir+"/"))
		switch {
		case item.partOf != r:
		case item.Repository != "" && item.Guest.Exists() && item.Guest.Type() != unix.S_IFREG && !item.Guest.IsDir():
			err = cmp.Or(err, fmt.Errorf("%s is not a file that git makes", item.Path))
		case part == held.GitNote:
			notes = append(notes, item)
		case part != held.GitState && (item.Repository != "" || r.isNew) || item.Guest.IsDir() && item.Repository == "":
		case path.Base(item.Path) == "index":
			indexes = append(indexes, item)
		default:
			state = append(state, item)
		}
	}
	for _, item := range slices.Concat(state, indexes) {
		if failure := l.readState(item); failure != nil {
			err = cmp.Or(err, fmt.Errorf("%s: %w", item.Path, failure))
		}
	}
	for _, item := range notes {
		l.readNote(item)
	}
	r.needed = l.history.Listed()
	return cmp.Or(err, l.findUnseen())
}

func (l *listing) readRef(ref held.RefChange) error {
	list := commitList{name: ref.Name, action: "modify"}
	switch {
	case ref.Guest == "" && !gitrepo.IsValid(ref.Name, ref.Host), ref.Guest != "" && !gitrepo.IsValid(ref.Name, ref.Guest):
		return fmt.Errorf("%s is not a ref that git makes", ref.Name)
	case strings.HasPrefix(policy.FoldName(ref.Name), "refs/replace/"):
		return fmt.Errorf("%s would make git take one object for another", ref.Name)
	case l.classes().IsHidden(path.Join(l.r.dir, ref.Name), unix.S_IFREG):
		return fmt.Errorf("%s is hidden", ref.Name)
	case ref.Guest == "":
		list.action = "remove"
	case ref.Host == "":
		list.action = "add"
	}
	var err error
	if ref.Guest != "" {
		list.commits, err = l.check(l.r.dir).ListRefs(ref.Name, nil, []byte(ref.Guest))
	}
	l.add(list)
	return err
}

func (l *listing) add(list commitList) {
	for _, c := range list.commits {
		for _, f := range c.Findings {
			l.found[f] = true
		}
	}
	l.r.lists = append(l.r.lists, list)
}

// read returns nil only for a removal.
func (l *listing) read(item *Item) ([]byte, error) {
	if item.Guest.Type() != unix.S_IFREG {
		return nil, nil
	}
	content, err := l.contentUpTo(gitindex.MaxSize, l.store.Tree, item.Path, item.Guest)
	return append([]byte{}, content...), err
}

func (l *listing) readState(item *Item) error {
	content, err := l.read(item)
	if err != nil {
		return err
	}
	if item.Repository != "" {
		l.r.files[item.Path] = content
	}
	gitDir, inside := l.r.locate(item.Path)
	switch class := l.classes().Class(item.Path, unix.S_IFREG); {
	case inside == "index" && content != nil:
		return l.readIndex(gitDir, item.Path, content)
	case class != protect.State && class != protect.Head && class != protect.Todo, l.r.unreadable && beneath.Within(inside, "reftable"):
		return nil
	}
	before, _ := l.store.Host.ReadFile(item.Path, gitindex.MaxSize) // What cannot be read excuses nothing.
	list := commitList{name: strings.TrimPrefix(item.Path, l.r.dir+"/"), action: item.Action()}
	list.commits, err = l.check(gitDir).ListRefs(policy.FoldName(inside), before, content)
	if inside == gitrepo.StashLog {
		list.name = "refs/stash"
	}
	if len(list.commits) > 0 || inside == "HEAD" || inside == gitrepo.StashLog {
		l.add(list)
	}
	return err
}

func (l *listing) readIndex(gitDir, name string, content []byte) error {
	index, err := gitindex.Read(beneath.WithContent(l.store, name, content), name, l.formatOf(l.r))
	if err != nil {
		return err
	}
	if shared := path.Join(gitDir, index.Shared); index.Shared != "" && !l.r.isNew { // The host may have let its own expire.
		if l.r.files[shared], err = l.store.ReadFile(shared, gitindex.MaxSize); err != nil || !gitindex.VerifyShared(shared, l.r.files[shared]) {
			return cmp.Or(err, errChangedSince)
		}
	}
	check := l.check(gitDir)
	found, changed, err := check.ListIndex(index)
	l.r.hasStaged[name] = !check.MatchesHead(l.store, index)
	for _, f := range found {
		if !l.found[f] {
			l.found[f], l.r.staged = true, append(l.r.staged, f)
		}
	}
	for _, tracked := range changed {
		item := l.item(path.Join(check.Worktree(), tracked))
		if check.Worktree() == "" || item == nil || item.partOf != nil {
			continue
		}
		item.trackedBy = l.r
		if item.Group == Held && l.classes().Class(item.Path, kindOf(item.Change)) == protect.Protected && l.isKnown(check, tracked, item) {
			item.Group = Ordinary
		}
	}
	return err
}

// isKnown reports whether the host's git has a protected file on both sides of a change, as it does for a checkout.
func (l *listing) isKnown(check *gitcheck.Check, tracked string, item *Item) bool {
	has := func(side beneath.Dir, state held.State) bool {
		content, err := l.contentUpTo(gitcheck.MaxFileSize, side, item.Path, state)
		return err == nil && state.Type() == unix.S_IFREG && check.GitHas(tracked, check.VersionOf(state.Mode, content))
	}
	if item.Host.Exists() && !has(l.store.Host, item.Host) {
		return false
	}
	return !item.Guest.Exists() && check.HasLacked(tracked) || has(l.store.Tree, item.Guest)
}

// readNote leaves the host's note if the host has changed it, or the guest's leads to what has not been shown.
func (l *listing) readNote(item *Item) {
	gitDir, inside := l.r.locate(item.Path)
	content, err := l.read(item)
	before, _ := l.store.Host.ReadFile(item.Path, gitindex.MaxSize) // There need not be one.
	isLog := strings.HasPrefix(inside, "logs/") && item.Repository != ""
	if isLog && content != nil {
		content = l.check(gitDir).TrimReflog(before, content)
	}
	switch {
	case strings.HasPrefix(inside, "sharedindex."): // It goes with its index.
	case err != nil || !isLog && !l.check(gitDir).NamesOnlyListed(before, content):
		item.omitted = true
	case item.Repository != "" && !l.store.HostHasChanged(l.r.dir, item.Path):
		l.r.files[item.Path] = content
	}
}

func (l *listing) findUnseen() error {
	objects := l.objectsOf(l.r)
	defer objects.Close()
	for f := range l.found {
		if f.Hidden || f.Mode == gitobject.ModeGitlink {
			continue
		}
		content, err := readBlob(objects, l.formatOf(l.r), f.ID)
		if err != nil && !objects.Has(f.ID) {
			return gitcheck.MissingError{ID: f.ID}
		}
		if err != nil || len(content) > patch.MaxSize {
			l.r.unseen = max(l.r.unseen, f.Name)
		}
	}
	return nil
}
