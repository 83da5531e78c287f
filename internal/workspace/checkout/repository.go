package checkout

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitignore"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
	"github.com/agentbox/agentbox/internal/workspace/gitrepo"
)

var errNoRepository = errors.New("it is not a git checkout, or its repository is outside the sandbox")

// repository has the two commits that matter of a checkout or of one of its submodules.
type repository struct {
	format gitobject.Format
	// head is the commit that the guest is on, or "" if it has made none, and headTree that commit's tree.
	head, headTree gitobject.ID
	// before and committed are the trees of the starting commit and of head.
	before, committed tree
	excludes          []byte

	copy    *gitrepo.Copy
	export  beneath.Dir
	objects *gitobject.Store
}

// tree has entries by their whole paths, those of directories too.
type tree map[string]entry

type entry struct {
	mode uint32
	id   gitobject.ID
}

// locate returns the mount that has an absolute path, and the path in it.
func (w *writer) locate(abs string) (*mount, string, error) {
	for _, m := range slices.Backward(w.mounts) {
		if beneath.Within(abs, m.Root) {
			return m, path.Join(".", strings.TrimPrefix(abs, m.Root)), nil
		}
	}
	return nil, "", errNoRepository
}

// follow returns where a file in dir leads, or otherwise if it is no such file.
func (w *writer) follow(dir, file, prefix, otherwise string) string {
	m, name, err := w.locate(path.Join(dir, file))
	if err != nil {
		return otherwise
	}
	text, err := m.Guest.ReadFile(name, unix.PathMax)
	target, ok := strings.CutPrefix(strings.TrimSpace(string(text)), prefix)
	switch {
	case err != nil || !ok:
		return otherwise
	case path.IsAbs(target):
		return path.Clean(target)
	}
	return path.Join(dir, target)
}

// openRepository opens that of the working tree at a path in the checkout.
func (w *writer) openRepository(ctx context.Context, dir, start string) (_ *repository, err error) {
	top := path.Join(w.files.Root, dir)
	own := w.follow(top, ".git", "gitdir: ", path.Join(top, ".git"))
	common := w.follow(own, "commondir", "", own)
	m, gitDir, err := w.locate(common)
	if err != nil {
		return nil, err
	}
	if info, err := m.Host.Stat(path.Join(gitDir, "objects")); err != nil || !info.IsDir() || !beneath.Within(own, common) {
		return nil, errNoRepository
	}
	r := &repository{format: gitobject.FormatOf(m.Host, gitDir), before: tree{}, committed: tree{}}
	r.excludes, _ = m.Guest.ReadFile(path.Join(gitDir, "info/exclude"), gitignore.MaxSize) // There need not be any.
	if r.copy, err = gitrepo.Open(m.Files, gitDir); err != nil {
		return nil, err
	}
	head := r.copy.Guest[path.Join(".", strings.TrimPrefix(own, common), "HEAD")]
	commits := slices.Compact(slices.DeleteFunc([]string{start, head}, func(id string) bool { return id == "" }))
	if r.export, err = r.copy.Export(ctx, r.format, commits...); err != nil {
		return nil, errors.Join(fmt.Errorf("read the commits that the sandbox started from and is on, %.12s: %w", commits, err), r.copy.Close())
	}
	r.objects = gitobject.Open(r.export, "objects", r.format)
	r.head, _ = gitobject.ParseID(head)
	if _, err = w.readCommit(r, start, r.before); err == nil {
		r.headTree, err = w.readCommit(r, head, r.committed)
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *repository) close() {
	r.objects.Close()
	r.export.Close()
	r.copy.Close()
}

func (r *repository) read(id gitobject.ID, want gitobject.Type) ([]byte, error) {
	kind, content, err := r.objects.Read(id)
	if err == nil && kind != want {
		return nil, fmt.Errorf("%s is a %s, where a %s belongs", id, kind, want)
	}
	return content, err
}

// readCommit fills a tree, and returns its ID. With no commit it does nothing.
func (w *writer) readCommit(r *repository, commit string, into tree) (gitobject.ID, error) {
	id, ok := gitobject.ParseID(commit)
	if !ok {
		return "", nil
	}
	content, err := r.read(id, gitobject.Commit)
	if err != nil {
		return "", err
	}
	info, err := gitobject.ParseCommit(r.format, content)
	if err == nil {
		err = w.readTree(r, info.Tree, ".", into)
	}
	if err != nil {
		return "", fmt.Errorf("commit %.12s: %w", commit, err)
	}
	return info.Tree, nil
}

func (w *writer) readTree(r *repository, id gitobject.ID, dir string, into tree) error {
	content, err := r.read(id, gitobject.Tree)
	if err != nil {
		return err
	}
	entries, err := gitobject.ParseTree(r.format, content)
	for _, e := range entries {
		name := path.Join(dir, e.Name)
		if strings.EqualFold(e.Name, ".git") || len(name) >= unix.PathMax {
			return fmt.Errorf("git would not check out the path %.200q", name)
		}
		if err := w.count(name, 0); err != nil {
			return err
		}
		into[name] = entry{e.Mode, e.ID}
		if e.Mode == gitobject.ModeDir {
			if err := w.readTree(r, e.ID, name, into); err != nil {
				return err
			}
		}
	}
	return err
}

// hash returns the ID that git would give a tree that has no entries for directories.
func (t tree) hash(f gitobject.Format) gitobject.ID {
	names := slices.Sorted(maps.Keys(t)) // For whole paths, that is git's order.
	var hashDir func(prefix string) gitobject.ID
	hashDir = func(prefix string) gitobject.ID {
		var content []byte
		for len(names) > 0 && strings.HasPrefix(names[0], prefix) {
			base, _, isDir := strings.Cut(names[0][len(prefix):], "/")
			e := t[names[0]]
			if isDir {
				e = entry{gitobject.ModeDir, hashDir(prefix + base + "/")}
			} else {
				names = names[1:]
			}
			content = fmt.Appendf(content, "%o %s\x00%s", e.mode, base, string(e.id))
		}
		return f.Hash(gitobject.Tree, content)
	}
	return hashDir("")
}

// writeGitDir gives the copy a shallow repository that is on the guest's commit.
func (w *writer) writeGitDir(ctx context.Context, r *repository) error {
	files := map[string]string{"HEAD": "ref: refs/heads/main\n", "config": "[core]\n\tbare = false\n"}
	if r.format == gitobject.SHA256 {
		files["config"] += "\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n"
	}
	if r.head != "" {
		files["HEAD"] = r.head.String() + "\n"
		if err := r.copy.IndexExport(ctx, r.head); err != nil {
			return err
		}
	}
	err := errors.Join(w.makeDir(".git/objects"), w.makeDir(".git/refs"))
	for name, text := range files {
		err = errors.Join(err, w.make(".git/"+name, beneath.Spec{Mode: gitobject.ModeFile, Content: strings.NewReader(text)}))
	}
	return errors.Join(err, beneath.Walk(r.export, ".", false, func(name string, kind uint32) error {
		if kind != unix.S_IFREG || name != "index" && name != "shallow" && !strings.HasPrefix(name, "objects/") {
			return nil
		}
		spec, done, err := beneath.Copy(r.export, name)
		defer done()
		if err != nil {
			return err
		}
		return w.make(".git/"+name, spec)
	}))
}
