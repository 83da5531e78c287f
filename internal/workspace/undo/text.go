package undo

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/patch"
)

// isListed leaves out what only resets a time, and the directories in a repository.
func (s *Step) isListed() bool {
	return !s.minor && (s.git.dir == "" || !s.isDir())
}

func (s *Step) isDir() bool { return s.want.isDir() || !s.want.exists() && s.now.isDir() }

// Count returns how many steps with an outcome are worth listing.
func (p *Plan) Count(outcome Outcome) (count int) {
	for _, s := range p.Steps {
		if s.Outcome == outcome && s.isListed() {
			count++
		}
	}
	return count
}

// HasWork reports whether applying the plan would do anything worth listing.
func (p *Plan) HasWork() bool { return p.Count(Undone)+len(p.waiting.removals) > 0 }

// IsEmpty reports whether there is nothing to say.
func (p *Plan) IsEmpty() bool {
	return !p.HasWork() && p.Count(Left)+p.Count(Lost) == 0 && !p.Incomplete
}

// WriteText writes the plan for a terminal. Unless all is set, a repository gets a line for each action, and so does a
// directory that is restored or removed as a whole.
func (p *Plan) WriteText(w io.Writer, all bool) {
	fmt.Fprintf(w, "Workspace %s\n", escape.Text(p.Path()))
	for outcome, title := range []string{Undone: "To be put back as it was", Left: "To be left as it is", Lost: "Cannot be restored"} {
		if p.Count(Outcome(outcome)) == 0 {
			continue
		}
		fmt.Fprintf(w, "\n%s\n", title)
		for _, r := range p.rows(Outcome(outcome), all) {
			fmt.Fprintf(w, "  %s\n", r)
		}
	}
	if len(p.waiting.removals) > 0 {
		fmt.Fprintf(w, "\nTo be dropped: the held removal of %s, which the host still has.\n", plural.Count(len(p.waiting.removals), "path"))
	}
	if p.Incomplete {
		fmt.Fprint(w, "\nSome changes could not be recorded, and are neither listed nor undone. `agentbox log` says why.\n")
	}
}

// row is a line of the text. One that stands for what is in a directory counts the files.
type row struct {
	action, name, why string
	files             int
}

func (r row) String() string {
	text := escape.Text(r.name)
	if r.action != "" {
		text = fmt.Sprintf("%-7s  %s", r.action, text)
	}
	if r.files > 0 {
		text += fmt.Sprintf("  (%s)", plural.Count(r.files, "file"))
	}
	if r.why != "" {
		text += "  " + escape.Text(r.why)
	}
	return text
}

func (p *Plan) rows(outcome Outcome, all bool) (rows []row) {
	places := map[row]int{}
	for _, s := range p.Steps {
		if s.Outcome != outcome || !s.isListed() {
			continue
		}
		r, group := row{name: s.Path, why: s.Why}, ""
		if outcome == Undone {
			r.action = s.Action()
		}
		if !all {
			group = p.groupOf(s)
		}
		if group != "" {
			r.name = group + "/"
		} else if s.isDir() {
			r.name += "/"
		}
		if _, ok := places[r]; !ok {
			places[r], rows = len(rows), append(rows, r)
		}
		if group != "" && !s.isDir() {
			rows[places[r]].files++
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return strings.Compare(a.name, b.name) })
	return rows
}

// groupOf returns the directory whose line stands for a step, if there is one.
func (p *Plan) groupOf(s *Step) (group string) {
	group = s.git.dir
	for dir := path.Dir(s.Path); dir != "."; dir = path.Dir(dir) {
		above := p.byPath[dir]
		isAlike := above != nil && above.isDir() && above.Outcome == s.Outcome && above.Why == s.Why && above.Action() == s.Action()
		if isAlike && s.Action() != "revert" && (group == "" || len(dir) < len(group)) {
			group = dir
		}
	}
	return group
}

// Changed lists the files that have changed, outside git's directories.
func (p *Plan) Changed() (names []string) {
	for _, s := range p.Steps {
		isFile := s.want.exists() && !s.want.isDir() || s.now.exists() && !s.now.isDir()
		if isFile && !s.minor && s.git.dir == "" {
			names = append(names, s.Path)
		}
	}
	return names
}

// WritePatch writes how those have changed, but for the ones to skip, as a unified diff.
func (p *Plan) WritePatch(w io.Writer, skip map[string]bool) error {
	title := "\nOn the host already, since the sandbox last started\n"
	for _, name := range p.Changed() {
		if skip[name] {
			continue
		}
		if _, err := io.WriteString(w, title+"\n"+p.patchOf(p.byPath[name])); err != nil {
			return err
		}
		title = ""
	}
	return nil
}

func (p *Plan) patchOf(s *Step) string {
	change := patch.Change{Name: s.Path, OldMode: s.want.Mode, NewMode: s.now.Mode}
	text := change.Header()
	if s.Outcome == Left {
		text += "this includes what the host has changed since\n"
	}
	if s.sameContent {
		return text
	}
	if max(s.want.Size, s.now.Size) > patch.MaxSize {
		return text + fmt.Sprintf("too large to show, from %d to %d bytes\n", s.want.Size, s.now.Size)
	}
	before, after, err := p.readBoth(s)
	if err != nil {
		return text + "cannot be shown: " + escape.Text(err.Error()) + "\n"
	}
	return text + change.LinesOrSizes(before, after)
}

// readBoth returns what a step's path had and has: the content of a file, or the target of a link.
func (p *Plan) readBoth(s *Step) (before, after []byte, err error) {
	switch s.now.kind() {
	case unix.S_IFREG:
		after, err = p.host.ReadFile(s.Path, patch.MaxSize)
	case unix.S_IFLNK:
		var target string
		target, err = p.host.Readlink(s.Path)
		after = []byte(target)
	}
	if s.want.Content == 0 {
		return s.want.Target, after, err
	}
	err = errors.Join(err, p.withContent(s.want, func(content io.Reader) (err error) {
		before, err = io.ReadAll(content)
		return err
	}))
	return before, after, err
}
