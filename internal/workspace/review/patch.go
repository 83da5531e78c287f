package review

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/workspace/gitcheck"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/patch"
)

var errChangedSince = errors.New("it has changed since it was listed; run the command again")

// content returns a file's content, or a link's target, if it is still the one that has the state.
func (w *Workspace) content(layer beneath.Dir, name string, state held.State) ([]byte, error) {
	return w.contentUpTo(patch.MaxSize, layer, name, state)
}

func (w *Workspace) contentUpTo(limit int64, layer beneath.Dir, name string, state held.State) (data []byte, err error) {
	switch state.Type() {
	case unix.S_IFREG:
		data, err = layer.ReadFile(name, limit)
	case unix.S_IFLNK:
		var target string
		target, err = layer.Readlink(name)
		data = []byte(target)
	default:
		return nil, nil
	}
	if beneath.Absent(err) || err == nil && held.StateFor(state.Mode, data) != state {
		return nil, errChangedSince
	}
	return data, err
}

// WritePatches writes all that a person must have seen to apply the items: their own content, the files that they turn
// on, and the protected content that git could install afterwards.
func (w *Workspace) WritePatches(to io.Writer) error {
	shown := map[string]bool{}
	for _, item := range Significant(w.Items) {
		if item.Group == GitData {
			continue
		}
		fmt.Fprintln(to)
		if err := w.WritePatch(to, item); err != nil {
			return err
		}
		for _, s := range item.turnsOn {
			own := w.item(s.name)
			// An item's patch has only the lines that change, and the rest may be the guest's too.
			if shown[s.name] || !s.onHost.Exists() || s.onHost.IsDir() || own != nil && own.Conflict == nil && !own.Guest.Exists() {
				continue
			}
			shown[s.name] = true
			if err := w.writeScript(to, item, s); err != nil {
				return err
			}
		}
	}
	for _, r := range w.repositories {
		if err := w.writeFindings(to, r, true); err != nil {
			return err
		}
	}
	return nil
}

func (w *Workspace) writeScript(to io.Writer, cause Item, s script) error {
	name := escape.Text(s.name)
	fmt.Fprintf(to, "\n%s turns on %s, which is on the host already (%s)\n", escape.Text(cause.Path), name, patch.Describe(s.onHost.Mode))
	content, err := w.content(w.store.Host, s.name, s.onHost)
	if errors.Is(err, unix.EFBIG) {
		_, err = fmt.Fprintln(to, "too large to show")
		return err
	} else if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	_, err = io.WriteString(to, patch.Change{Name: s.name, NewMode: s.onHost.Mode}.Lines(nil, content))
	return err
}

// WriteCommitted writes the protected content that a fetch would add to the host's history.
func (w *Workspace) WriteCommitted(to io.Writer) (err error) {
	for _, r := range w.repositories {
		if r.isNew {
			continue
		}
		if r.invalid != nil {
			fmt.Fprintf(to, "\nNot all of the commits in %s could be read: %s\n", escape.Text(r.dir), escape.Text(r.invalid.Error()))
		}
		err = errors.Join(err, w.writeFindings(to, r, false))
	}
	return err
}

// writeFindings shows each version of a protected file once. With the items, that leaves out those that are shown as files.
func (w *Workspace) writeFindings(to io.Writer, r *repository, withItems bool) (err error) {
	objects, shown := w.objectsOf(r), map[gitcheck.Finding]bool{}
	defer objects.Close()
	write := func(where string, found []gitcheck.Finding) {
		for _, f := range found {
			item := w.item(path.Join(r.worktree, f.Name))
			if shown[f] || withItems && item != nil && item.Group == Held && w.hasVersion(item, r, f) {
				continue
			}
			shown[f] = true
			fmt.Fprintf(to, "\n%s has %s", where, escape.Text(f.Name))
			err = errors.Join(err, w.writeFinding(to, r, objects, f))
		}
	}
	for _, list := range r.lists {
		for _, c := range slices.Backward(list.commits) {
			write(fmt.Sprintf("commit %.12s (%s)", c.ID, audit.Printable(c.Subject)), c.Findings)
		}
	}
	if withItems {
		write("the index", r.staged)
	}
	return err
}

// hasVersion reports whether the guest's file is what git has recorded.
func (w *Workspace) hasVersion(item *Item, r *repository, f gitcheck.Finding) bool {
	content, err := w.content(w.store.Tree, item.Path, item.Guest)
	return err == nil && item.merged == nil && item.Guest.Same(held.StateFor(f.Mode, content)) && w.formatOf(r).Hash(gitobject.Blob, content) == f.ID
}

func (w *Workspace) writeFinding(to io.Writer, r *repository, objects *gitobject.Store, f gitcheck.Finding) error {
	var text string
	switch {
	case f.Hidden:
		text = ", which would overwrite or reveal a hidden file\n"
	case f.Mode == gitobject.ModeGitlink:
		text = fmt.Sprintf(" (a submodule, at %v)\n", f.ID)
	default:
		text = " (" + patch.Describe(f.Mode) + ")\n"
		if content, err := readBlob(objects, w.formatOf(r), f.ID); err != nil || len(content) > patch.MaxSize {
			text += fmt.Sprintf("too large to show; it is the object %v\n", f.ID)
		} else {
			text += patch.Change{Name: f.Name, NewMode: f.Mode}.Lines(nil, content)
		}
	}
	_, err := io.WriteString(to, text)
	return err
}

// WritePatch writes what applying an item would change.
func (w *Workspace) WritePatch(to io.Writer, item Item) error {
	change := patch.Change{Name: item.Path, OldMode: item.Host.Mode, NewMode: item.Result().Mode}
	if item.merged != nil && item.Host.Exists() && item.Guest.Exists() {
		change.NewMode = change.OldMode
	}
	text := change.Header()
	before, beforeErr := w.content(w.store.Host, item.Path, item.Host)
	after, afterErr := w.content(w.store.Tree, item.Path, item.Guest)
	if item.merged != nil {
		after = item.merged
	}
	if errors.Is(beforeErr, unix.EFBIG) && afterErr == nil && item.Guest.Exists() {
		text, beforeErr = text+"the old content is too large to show; this is all of the new\n", nil
	}
	err := errors.Join(beforeErr, afterErr)
	switch {
	case errors.Is(err, errChangedSince):
		return fmt.Errorf("%s: %w", escape.Text(item.Path), errChangedSince)
	case errors.Is(err, unix.EFBIG):
		text += "too large to show\n"
		if item.Guest.Exists() {
			text += fmt.Sprintf("the new SHA-256 is %s, and the file is %s\n", item.Guest.Sum, escape.Text(held.FileIn(w.dir, item.Path)))
		}
	case err != nil:
		return err
	// A shell runs a script that has a NUL in it, so one must not be a way to avoid being read.
	case item.Group == Ordinary:
		text += change.LinesOrSizes(before, after)
	default:
		text += change.Lines(before, after)
	}
	_, err = io.WriteString(to, text)
	return err
}
