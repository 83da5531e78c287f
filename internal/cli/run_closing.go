package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
	"mvdan.cc/sh/v3/syntax"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/run/keeper"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/review"
	"github.com/agentbox/agentbox/internal/workspace/undo"
	"github.com/agentbox/agentbox/policy"
)

const (
	// With these, the four sections fit a terminal of 24 lines.
	maxSectionLines = 4
	maxLineWidth    = 110
)

// section is a part of the screen at the end of a run. Its text is printable.
type section struct {
	title, next string
	lines       []string
}

func (s section) writeTo(w io.Writer) {
	if s.title == "" {
		return
	}
	fmt.Fprintf(w, "%s: %s\n", s.title, s.next)
	for i, line := range s.lines {
		if i == maxSectionLines-1 && len(s.lines) > maxSectionLines {
			fmt.Fprintf(w, "  and %d more\n", len(s.lines)-i)
			break
		}
		fmt.Fprintln(w, " ", line)
	}
}

// clip shortens printable text.
func clip(text string) string {
	if letters := []rune(text); len(letters) > maxLineWidth {
		return string(letters[:maxLineWidth-1]) + "…"
	}
	return text
}

// printClosing sums up a run on standard error. For an exec it does nothing.
func printClosing(c *cli.Context, s *manager.Sandbox, command keeper.Info, inUse bool) {
	var note runNote
	if json.Unmarshal(command.Note, &note) != nil {
		return
	}
	b := s.Box()
	flushLog(c, b)
	records, err := b.Records()
	if err != nil {
		warn(c, "%v", err)
	}
	records = slices.DeleteFunc(records, func(r audit.Record) bool { return r.Time.Before(note.Began) })
	workspaces, err := openWorkspaces(b)
	defer closeWorkspaces(workspaces)
	if err != nil {
		warn(c, "%v", err)
	}
	summaries := summarize(c, workspaces, records)
	starts, _ := undo.Starts(undo.Dir(b.Held)) // Then undo is not offered.

	commits, changes := commitSection(c.Context, s.Spec.Labels[run.ProjectLabel], note.Tips), changeSection(b.Arg(), summaries)
	if len(starts) > 0 && undo.HasChanges(starts[0]) {
		first := ""
		if inUse {
			first = "`agentbox stop " + b.Arg() + "` and "
		}
		if last := cmp.Or(titled(&changes), titled(&commits)); last != nil {
			last.next += fmt.Sprintf(", or take it all back with %s`agentbox undo %s`", first, b.Arg())
		}
	}
	sections := []section{commits, changes, heldSection(b.Arg(), summaries), denialSection(c, b.Arg(), records, note.Quiet, inUse)}
	state := "has stopped"
	if inUse {
		state = "goes on, for its other commands"
	} else if run.IsTemporary(s) {
		state = "has been removed"
	}
	if !slices.ContainsFunc(sections, func(s section) bool { return s.title != "" }) {
		state += "; " + nothingToShow(workspaces)
	}
	fmt.Fprintf(c.App.ErrWriter, "agentbox: %s %s\n", b, state)
	for _, s := range sections {
		s.writeTo(c.App.ErrWriter)
	}
}

func nothingToShow(guarded []*review.Workspace) string {
	if slices.ContainsFunc(guarded, func(w *review.Workspace) bool { return w.Mode != policy.Raw }) {
		return "no changes, and no denials"
	}
	return "no denials"
}

func titled(s *section) *section {
	if s.title == "" {
		return nil
	}
	return s
}

// commitSection lists the commits that have reached the host's repository.
func commitSection(ctx context.Context, root string, tips []string) (s section) {
	who, err := caller.Get()
	if err != nil {
		return s
	}
	p, err := run.FindProject(ctx, who, root)
	if err != nil || p.Root != root {
		return s
	}
	var ids []string
	for _, commit := range p.CommitsSince(ctx, tips) {
		s.lines, ids = append(s.lines, clip(escape.Text(commit.ID+" "+commit.Subject))), append(ids, commit.ID)
	}
	if len(ids) == 0 {
		return s
	}
	s.title, s.next = plural.Count(len(ids), "commit"), "read with `git show "+strings.Join(ids, " ")+"`"
	if len(ids) > maxSectionLines {
		s.next = fmt.Sprintf("read with `git log -p --branches -n %d`", len(ids))
	}
	return s
}

func changeSection(box string, summaries []review.Summary) (s section) {
	var files []review.File
	var others int64
	for _, summary := range summaries {
		others += summary.Unlisted
		for _, f := range summary.Files {
			if f.IgnoredBy != "" && !f.Waiting {
				others++
			} else if !f.Waiting {
				files = append(files, f)
			}
		}
	}
	if len(files) == 0 && others == 0 {
		return s
	}
	s = section{title: plural.Count(len(files), "file") + " changed", next: "read with `agentbox diff --patch " + box + "`", lines: fileLines(files)}
	if others > 0 {
		s.title += fmt.Sprintf(", and %d ignored or unlisted", others)
	}
	return s
}

// fileLines puts first the files that the host may run.
func fileLines(files []review.File) (lines []string) {
	order := []review.Group{review.Held, review.Flagged, review.Ordinary}
	slices.SortStableFunc(files, func(a, b review.File) int { return slices.Index(order, a.Group) - slices.Index(order, b.Group) })
	for _, f := range files {
		line := clip(fmt.Sprintf("%-7s %s", f.Action, f.Path))
		if f.Group == review.Flagged {
			line += "  (flagged)"
		}
		lines = append(lines, line)
	}
	return lines
}

func heldSection(box string, summaries []review.Summary) (s section) {
	var files []review.File
	waiting, commits := 0, []string{}
	for _, summary := range summaries {
		waiting += summary.Waiting()
		for _, f := range summary.Files {
			if f.Waiting && f.Group != review.GitData {
				files = append(files, f)
			}
		}
		for _, repository := range summary.Repositories {
			for _, ref := range repository.Refs {
				for _, commit := range ref.Commits {
					commits = append(commits, clip(fmt.Sprintf("commit  %.7s %s", commit.ID, commit.Subject)))
				}
			}
		}
	}
	if waiting == 0 {
		return s
	}
	s = section{title: plural.Count(max(len(files), 1), "write"), lines: slices.Concat(commits[:min(len(commits), 1)], fileLines(files), commits[min(len(commits), 1):])}
	if len(commits) > 0 {
		s.title += " and " + plural.Count(len(commits), "commit")
	}
	s.title += " held"
	s.next = fmt.Sprintf("review with `agentbox apply %s`, or drop with `agentbox discard %[1]s`", box)
	return s
}

func denialSection(c *cli.Context, box string, records []audit.Record, quiet []string, running bool) (s section) {
	records = slices.DeleteFunc(slices.Clone(records), func(r audit.Record) bool {
		return r.Verdict == audit.WouldDeny || r.Denied() && slices.Contains(quiet, r.Rule)
	})
	rep := report.New("", "", records)
	_ = rep.MarkApproved(hostPresets(c)) // Then a fix is offered that is not needed.
	seen := map[string]bool{}
	for _, denial := range rep.Denials {
		// A lookup and a connection have the same fix.
		if key := cmp.Or(denial.Fix, denial.Subject); !denial.Approved && !seen[key] {
			seen[key] = true
			s.lines = append(s.lines, clip(denial.Subject)+"  "+denialAdvice(box, denial, running))
		}
	}
	if len(s.lines) > 0 {
		s.title, s.next = plural.Count(len(s.lines), "denial"), "see `agentbox log --denied "+box+"`"
	}
	return s
}

func denialAdvice(box string, denial report.Line, running bool) string {
	fix := strings.TrimPrefix(denial.Fix, policy.AnnotationPrefix)
	rule, isRule := strings.CutPrefix(fix, "egress.allow=")
	quoted, err := syntax.Quote(rule, syntax.LangPOSIX)
	switch {
	case fix == "" || err != nil || len(quoted) > maxLineWidth:
		return "(" + clip(denial.Detail) + ")"
	case isRule && running:
		return "allow with `agentbox allow " + box + " " + quoted + "`"
	case isRule:
		return "next time, pass `--allow " + quoted + "`"
	}
	return "next time, pass `-a " + quoted + "`"
}
