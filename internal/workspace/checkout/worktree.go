package checkout

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitignore"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

// worktree copies the files of one repository. Its paths are relative to top, which is relative to the checkout.
type worktree struct {
	*writer
	*repository
	top string
	// written has no entries for directories. submodules has what stands for each of those, which list their own changes.
	written    tree
	submodules map[string]tree
	// ignored has the files that a pattern covers.
	ignored map[string]bool
}

// patterns has the rules of the starting commit and those of now. Either can make a file ignored, so that no edit
// of a .gitignore brings one along.
type patterns struct {
	before, now ignoreRules
	// all is set in a directory that is ignored.
	all bool
}

func (w *writer) writeWorktree(ctx context.Context, r *repository, top string) (tree, error) {
	t := &worktree{writer: w, repository: r, top: top, written: tree{}, submodules: map[string]tree{}, ignored: map[string]bool{}}
	user, err := ignoreRules{}.with(".", w.userExcludes)
	if err != nil {
		return nil, err
	}
	now, err := user.with(".", r.excludes)
	if err == nil {
		err = t.walk(ctx, ".", patterns{before: user, now: now})
	}
	if err == nil {
		err = t.restoreMissing(ctx)
	}
	if err != nil {
		return nil, err
	}
	t.listChanges()
	for dir, files := range t.submodules {
		for name, e := range files {
			t.written[path.Join(dir, name)] = e
		}
	}
	return t.written, nil
}

func (t *worktree) abs(name string) string { return path.Join(t.top, name) }

// enter adds a directory's .gitignore to the patterns.
func (t *worktree) enter(dir string, p patterns) (_ patterns, err error) {
	name := path.Join(dir, ".gitignore")
	var before []byte
	if e := t.before[name]; e.mode&unix.S_IFMT == unix.S_IFREG {
		if before, err = t.read(e.id, gitobject.Blob); err != nil {
			return p, err
		}
	}
	now, err := t.files.Guest.ReadFile(t.abs(name), gitignore.MaxSize)
	if err != nil && !beneath.Absent(err) && !errors.Is(err, beneath.ErrNotRegular) {
		return p, err
	}
	if p.before, err = p.before.with(dir, before); err == nil {
		p.now, err = p.now.with(dir, now)
	}
	return p, err
}

func (t *worktree) walk(ctx context.Context, dir string, p patterns) error {
	entries, err := t.files.Guest.ReadDir(t.abs(dir))
	if err == nil {
		p, err = t.enter(dir, p)
	}
	for _, e := range entries {
		name, isDir := path.Join(dir, e.Name), e.Type == unix.S_IFDIR
		if err = errors.Join(err, context.Cause(ctx), t.count(name, 0)); err != nil {
			break
		}
		inner, committed := p, t.committed[name]
		inner.all = p.all || p.before.ignore(name, isDir) || p.now.ignore(name, isDir)
		isTracked := committed.mode != 0 && isDir == (committed.mode == gitobject.ModeDir || committed.mode == gitobject.ModeGitlink)
		switch {
		case strings.EqualFold(e.Name, ".git") || t.files.isHidden(t.abs(name), e.Type) || inner.all && !isTracked:
		case isDir && committed.mode == gitobject.ModeGitlink:
			if err = t.submodule(ctx, name); errors.Is(err, errNoRepository) {
				err = t.walk(ctx, name, inner)
			}
		case isDir:
			err = t.walk(ctx, name, inner)
		case e.Type == unix.S_IFREG || e.Type == unix.S_IFLNK:
			t.ignored[name] = inner.all
			err = t.file(name, isTracked)
		}
	}
	return err
}

// file copies a file that the sandbox has changed, or that nobody has.
func (t *worktree) file(name string, isTracked bool) (err error) {
	abs, committed := t.abs(name), t.committed[name]
	info, err := t.files.Guest.Stat(abs)
	if err != nil {
		return err
	}
	if t.files.bySandbox(abs) {
		mode := uint32(gitobject.ModeFile)
		if info.IsLink() {
			mode = gitobject.ModeSymlink
		} else if info.Mode&0o100 != 0 {
			mode = gitobject.ModeExecutable
		}
		t.written[name], err = t.copyFile(abs, t.format, mode)
		return err
	}
	if !isTracked || info.Type() != committed.mode&unix.S_IFMT {
		if committed.mode == 0 || committed.mode == gitobject.ModeDir { // Any other is listed when it is restored.
			t.result.LeftOut = append(t.result.LeftOut, abs)
		}
		return nil
	}
	copied, err := t.copyFile(abs, t.format, committed.mode)
	if err != nil {
		return err
	}
	if copied != committed && !t.isCheckoutOf(abs, committed.id) {
		return t.to.Remove(abs)
	}
	t.written[name] = committed
	return nil
}

// isCheckoutOf reports whether a file of the copy is what git makes of a blob: the content for which it is Git LFS's
// pointer, or its text with CRLF line ends.
func (t *worktree) isCheckoutOf(abs string, id gitobject.ID) bool {
	blob, err := t.read(id, gitobject.Blob)
	if err != nil {
		return false
	}
	const maxPointer = 1024
	if len(blob) < maxPointer && bytes.HasPrefix(blob, []byte("version ")) {
		if f, err := t.to.Open(abs); err == nil {
			defer f.Close()
			hash := sha256.New()
			if _, err := io.Copy(hash, f); err == nil && bytes.Contains(blob, fmt.Appendf(nil, "\noid sha256:%x\n", hash.Sum(nil))) {
				return true
			}
		}
	}
	text, err := t.to.ReadFile(abs, 2*int64(len(blob)))
	return err == nil && bytes.Equal(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), blob)
}

// restoreMissing writes the committed files that have been changed or removed on the host.
func (t *worktree) restoreMissing(ctx context.Context) error {
	for _, name := range slices.Sorted(maps.Keys(t.committed)) {
		e, abs := t.committed[name], t.abs(name)
		_, isSubmodule := t.submodules[name]
		if e.mode == gitobject.ModeDir || isSubmodule || t.dirs[abs] || t.isTaken(name) {
			continue
		}
		if e.mode == gitobject.ModeGitlink { // It is not checked out.
			t.written[name] = e
			if err := t.makeDir(abs); err != nil {
				return err
			}
			continue
		}
		if t.files.bySandbox(abs) || t.files.isHidden(abs, e.mode&unix.S_IFMT) {
			continue
		}
		blob, err := t.read(e.id, gitobject.Blob)
		if err = errors.Join(err, context.Cause(ctx)); err == nil {
			err = t.writeBlob(abs, e.mode, blob)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", abs, err)
		}
		t.written[name], t.result.LeftOut = e, append(t.result.LeftOut, abs)
	}
	return nil
}

// isTaken reports whether a file has been written at a path, or in the place of a directory above it.
func (t *worktree) isTaken(name string) bool {
	for ; name != "."; name = path.Dir(name) {
		if _, ok := t.written[name]; ok {
			return true
		}
	}
	return false
}

// submodule copies one that is checked out. The tree gets its commit if it has just that commit's files, and otherwise the files.
func (t *worktree) submodule(ctx context.Context, name string) error {
	if t.opened++; t.opened > maxSubmodules {
		return fmt.Errorf("the checkout has more than %d submodules", maxSubmodules)
	}
	start := ""
	if e := t.before[name]; e.mode == gitobject.ModeGitlink {
		start = e.id.String()
	}
	r, err := t.openRepository(ctx, t.abs(name), start)
	if err != nil {
		return fmt.Errorf("the submodule %s: %w", t.abs(name), err)
	}
	defer r.close()
	files, err := t.writeWorktree(ctx, r, t.abs(name))
	if err != nil {
		return err
	}
	if files.hash(r.format) == r.headTree {
		files = tree{".": {gitobject.ModeGitlink, r.head}}
	}
	t.submodules[name] = files
	return t.makeDir(t.abs(name))
}

func (t *worktree) listChanges() {
	for name, e := range t.written {
		switch before := t.before[name]; {
		case before.mode == 0 || before.mode == gitobject.ModeDir:
			t.result.Changes = append(t.result.Changes, Change{"add", t.abs(name), t.ignored[name]})
		case before != e:
			t.result.Changes = append(t.result.Changes, Change{"modify", t.abs(name), false})
		}
	}
	for name, e := range t.before {
		_, isThere := t.written[name]
		if e.mode == gitobject.ModeGitlink && t.submodules[name] != nil {
			isThere = true
		}
		if !isThere && e.mode != gitobject.ModeDir && !t.files.isHidden(t.abs(name), e.mode&unix.S_IFMT) {
			t.result.Changes = append(t.result.Changes, Change{"remove", t.abs(name), false})
		}
	}
}
