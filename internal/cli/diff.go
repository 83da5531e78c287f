package cli

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/review"
	"github.com/agentbox/agentbox/policy"
)

func diffCommand() *cli.Command {
	return &cli.Command{
		Name:      "diff",
		Usage:     "show what a sandbox has changed in its workspaces, and what is held for review",
		ArgsUsage: "BOX",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "patch", Aliases: []string{"p"}, Usage: "show the content of the changes"},
			&cli.BoolFlag{Name: "exit-code", Usage: "exit with 1 if writes are held, 0 if none are, and 2 on failure"},
			allFlag(),
			jsonFlag(),
		},
		Action: func(c *cli.Context) error {
			waiting, err := diff(c)
			switch {
			case c.Bool("exit-code") && err != nil:
				return &exitError{statusUsage, err}
			case c.Bool("exit-code") && waiting > 0:
				return &exitError{status: statusFailure}
			}
			return err
		},
	}
}

func diff(c *cli.Context) (waiting int, err error) {
	if c.Bool("patch") && c.Bool("json") {
		return 0, usagef(c, "choose --patch or --json")
	}
	b, records, err := onlyLog(c)
	if err != nil {
		return 0, err
	}
	defer mentionOtherWrites(c, b)
	all, err := openWorkspaces(b)
	defer closeWorkspaces(all)
	for _, w := range all {
		records = withoutUndone(records, b, w)
	}
	summaries, shown := summarize(c, all, records), false
	for i, s := range summaries {
		waiting += s.Waiting()
		if s.IsEmpty() || c.Bool("json") {
			continue
		}
		if shown {
			fmt.Fprintln(c.App.Writer)
		}
		s.WriteText(c.App.Writer, c.Bool("all"))
		shown = true
		if c.Bool("patch") {
			err = errors.Join(err, all[i].WritePatches(c.App.Writer))
		}
		if c.Bool("patch") && s.Mode == policy.Direct {
			err = errors.Join(err, writeUndoPatches(c.App.Writer, b, all[i], c.Bool("all")))
		}
	}
	switch {
	case c.Bool("json"):
		err = errors.Join(err, printJSON(c, summaries))
	case waiting > 0:
		fmt.Fprintf(c.App.Writer, "\nAccept the writes that are waiting with `agentbox apply %s`, or drop them with `agentbox discard %s`.\n", b.Arg(), b.Arg())
	case !shown && err == nil:
		fmt.Fprintf(c.App.Writer, "%s: no changes\n", b)
	}
	return waiting, err
}

// openWorkspaces returns those of a sandbox's guarded workspaces that can be opened, also with an error.
func openWorkspaces(b boxes.Box) (all []*review.Workspace, err error) {
	dirs, err := held.List(b.Held)
	for _, dir := range dirs {
		w, failure := review.Open(dir)
		if errors.Is(failure, held.ErrNoWorkspace) {
			if count, _ := held.CountIn(dir); count == 0 {
				continue
			}
		}
		if failure != nil {
			err = errors.Join(err, errors.New(escape.Text(failure.Error())))
		} else {
			all = append(all, w)
		}
	}
	return all, err
}

func closeWorkspaces(all []*review.Workspace) {
	for _, w := range all {
		w.Close()
	}
}

func summarize(c *cli.Context, all []*review.Workspace, records []audit.Record) []review.Summary {
	summaries := []review.Summary{}
	for _, w := range all {
		s := w.Summarize(records)
		commits, err := w.FlaggedCommits(c.Context)
		if err != nil {
			warn(c, "cannot tell which commits in %s touch protected paths: %v", s.Workspace, err)
		}
		s.Commits = append(s.Commits, commits...)
		summaries = append(summaries, s)
	}
	return summaries
}
