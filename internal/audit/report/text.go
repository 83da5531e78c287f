package report

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/agentbox/agentbox/policy"
)

// These bound each section, and each subject, on a terminal.
const (
	maxTextLines = 40
	maxTextWidth = 160
)

// section is a titled part of a report.
type section struct {
	Title string
	Lines []Line
	// More counts the lines that were left out.
	More int
	// whole says that nothing may be left out of it, and counts are lines that stand for many others.
	whole  bool
	counts []Line
}

// sections cuts each section to limit lines and counts ignored files, unless all is set. Files that are
// held, flagged or refused are always listed.
func (rep *Report) sections(limit int, all bool) []section {
	files := section{Title: "Other files", Lines: rep.Files}
	if !all {
		files.Lines, files.counts = countIgnored(rep.Files)
	}
	sections := []section{
		{Title: "Denials", Lines: rep.Denials}, {Title: "Destinations", Lines: rep.Destinations},
		{Title: "Secrets used", Lines: rep.Secrets}, {Title: "Policy", Lines: rep.Policy},
		{Title: "Files held, flagged or refused", Lines: slices.Concat(rep.Commits, rep.Notable), whole: true}, files,
		{Title: "Commands", Lines: rep.Commands}, {Title: "Processes, as the guest reports them", Lines: rep.Programs},
	}
	if len(rep.Operations) > 0 {
		sections = slices.Insert(sections, 2, section{Title: "Pushes, mutations and tool calls", Lines: rep.Operations})
	}
	for i, s := range sections {
		sections[i].whole = s.whole || all
		if !sections[i].whole {
			sections[i].Lines, sections[i].More = slices.Concat(truncateFairly(s.Lines, limit), s.counts), max(len(s.Lines)-limit, 0)
		}
	}
	return sections
}

// truncateFairly takes lines from each origin in turn, so that a flood does not crowd the others out.
func truncateFairly(lines []Line, limit int) []Line {
	if len(lines) <= limit {
		return lines
	}
	kept := slices.SortedStableFunc(slices.Values(lines), func(a, b Line) int { return a.rank - b.rank })[:limit]
	slices.SortStableFunc(kept, func(a, b Line) int { return a.First.Compare(b.First) })
	return kept
}

func (rep *Report) overview() string {
	text := fmt.Sprintf("%s, for %v; %s, %d CPUs, %v; phase %s", rep.Began.Local().Format(time.DateTime+" MST"),
		rep.Ended.Sub(rep.Began).Round(time.Second), rep.Accelerator, rep.CPUs, policy.Size(rep.Memory), rep.Phase)
	if rep.Starts > 1 {
		text += fmt.Sprintf("; started %d times", rep.Starts)
	}
	if rep.Status != nil {
		text += fmt.Sprintf("; exit status %d", *rep.Status)
	}
	if rep.Undetailed > 0 {
		text += fmt.Sprintf("; %d events of a flood were only counted", rep.Undetailed)
	}
	return text
}

// WriteText writes the report for a terminal. With all, it leaves nothing out.
func (rep *Report) WriteText(to io.Writer, all bool) error {
	w := bufio.NewWriter(to)
	fmt.Fprintf(w, "Sandbox %s\n%s\n", cmp.Or(rep.Name, rep.ID), rep.overview())
	for _, v := range rep.latestVerifications(all) {
		fmt.Fprintf(w, "\nVerification, %s\n", v.Time.Local().Format(time.DateTime))
		v.WriteText(w, all)
	}
	for _, s := range rep.sections(maxTextLines, all) {
		fmt.Fprintf(w, "\n%s\n", s.Title)
		if len(s.Lines) == 0 {
			fmt.Fprintln(w, "  none")
		}
		for _, line := range s.Lines {
			if subject := []rune(line.Subject); len(subject) > maxTextWidth && !s.whole {
				line.Subject = string(subject[:maxTextWidth]) + "…"
			}
			fmt.Fprintf(w, "%6dx %s", line.Count, line.Subject)
			if line.Detail != "" {
				fmt.Fprintf(w, "  %s", line.Detail)
			}
			if line.Approved {
				fmt.Fprint(w, "; allowed since")
			} else if line.Fix != "" {
				fmt.Fprintf(w, "\n        to allow it: %s", line.Fix)
			}
			fmt.Fprintln(w)
		}
		if s.More > 0 {
			fmt.Fprintf(w, "  and %d more, which --all lists\n", s.More)
		}
	}
	return w.Flush()
}
