package checkout

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

// Limits on a checkout. A few of git's objects, or one sparse file, can stand for any amount.
const (
	// maxPaths counts each file up to four times: in both commits, as listed and as copied,
	// and maxPathBytes the lengths of their names.
	maxPaths      = 2_000_000
	maxPathBytes  = 256 << 20
	maxBytes      = 16 << 30
	maxSubmodules = 256
)

// Result describes a copy. Its paths are the guest's, so escape them.
type Result struct {
	// Head is the commit that the sandbox is on, and Tree the ID that git would give the copy's files.
	Head, Tree string
	// Changes are from the starting commit, in the order of their paths.
	Changes []Change
	// LeftOut are the paths whose uncommitted changes were made on the host.
	LeftOut []string
}

// Change is a file that differs from the starting commit's.
type Change struct {
	// Action is "add", "modify" or "remove".
	Action, Path string
	// Ignored says that the file is there only because it was committed in spite of a pattern.
	Ignored bool
}

// writer makes one copy.
type writer struct {
	mounts []*mount
	// files is the checkout's mount.
	files        *authorship
	userExcludes []byte

	to       beneath.Dir
	uid, gid uint32
	// dirs are those that the copy has.
	dirs map[string]bool

	// These count against the limits. opened counts submodules.
	paths, pathBytes, bytes, opened int64
	result                          Result
}

// Write makes the copy in an empty directory, for a user.
func Write(ctx context.Context, s Sandbox, to beneath.Dir, uid, gid uint32) (Result, error) {
	w := &writer{userExcludes: s.Excludes, to: to, uid: uid, gid: gid, dirs: map[string]bool{".": true}}
	for _, root := range slices.Compact([]string{s.Root, cmp.Or(s.Repository, s.Root)}) {
		m, err := openMount(root, s.Held)
		if err != nil {
			return Result{}, err
		}
		defer m.close()
		w.mounts = append(w.mounts, m)
	}
	w.files = newAuthorship(w.mounts[0], s)
	r, err := w.openRepository(ctx, ".", s.Start)
	if err != nil {
		return Result{}, err
	}
	defer r.close()
	written, err := w.writeWorktree(ctx, r, ".")
	if err == nil {
		err = w.writeGitDir(ctx, r)
	}
	if err != nil {
		return Result{}, err
	}
	w.result.Head, w.result.Tree = r.head.String(), written.hash(r.format).String()
	slices.SortFunc(w.result.Changes, func(a, b Change) int { return cmp.Compare(a.Path, b.Path) })
	slices.Sort(w.result.LeftOut)
	return w.result, nil
}

// count charges a path and its content against the limits.
func (w *writer) count(name string, size int64) error {
	w.paths, w.pathBytes, w.bytes = w.paths+1, w.pathBytes+int64(len(name)), w.bytes+min(size, maxBytes+1)
	switch {
	case w.paths > maxPaths || w.pathBytes > maxPathBytes:
		return fmt.Errorf("the checkout has too many files, at %.200q; the limit is about %d", name, maxPaths/4)
	case w.bytes > maxBytes:
		return fmt.Errorf("with %.200q, the files that git does not ignore are over the limit of %d GiB", name, maxBytes>>30)
	}
	return nil
}

func (w *writer) makeDir(name string) error {
	if w.dirs[name] {
		return nil
	}
	w.dirs[name] = true
	return w.make(name, beneath.Spec{Mode: unix.S_IFDIR | 0o755})
}

// make makes a file of the copy, and the directories above it.
func (w *writer) make(name string, spec beneath.Spec) error {
	if err := w.makeDir(path.Dir(name)); err != nil {
		return err
	}
	spec.UID, spec.GID = w.uid, w.gid
	return w.to.Make(name, spec)
}

// copyFile copies a file or a link as the guest sees it. The entry is that of the very bytes which it has written.
func (w *writer) copyFile(name string, f gitobject.Format, mode uint32) (entry, error) {
	if mode == gitobject.ModeSymlink {
		target, err := w.files.Guest.Readlink(name)
		if err != nil {
			return entry{}, err
		}
		return entry{mode, f.Hash(gitobject.Blob, []byte(target))}, w.make(name, beneath.Spec{Mode: mode, Target: target})
	}
	file, err := w.files.Guest.Open(name)
	if err != nil {
		return entry{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err == nil {
		err = w.count(name, info.Size())
	}
	if err != nil {
		return entry{}, err
	}
	hash, content := f.BlobHash(info.Size()), &io.LimitedReader{R: file, N: info.Size()}
	if err := w.make(name, beneath.Spec{Mode: mode, Content: io.TeeReader(content, hash)}); err != nil {
		return entry{}, err
	}
	if content.N > 0 {
		return entry{}, fmt.Errorf("%s has changed while it was read; wait for the sandbox to finish", name)
	}
	return entry{mode, gitobject.ID(hash.Sum(nil))}, nil
}

// writeBlob writes a file as a commit has it.
func (w *writer) writeBlob(name string, mode uint32, content []byte) error {
	if err := w.count(name, int64(len(content))); err != nil {
		return err
	}
	text := string(content)
	return w.make(name, beneath.Spec{Mode: mode, Target: text, Content: strings.NewReader(text)})
}
