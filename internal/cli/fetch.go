package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/review"
	"github.com/agentbox/agentbox/policy"
)

func fetchCommand() *cli.Command {
	return &cli.Command{
		Name:        "fetch",
		Usage:       "import a sandbox's waiting commits, tags and stashes under names of their own",
		ArgsUsage:   "BOX",
		Description: "Runs none of the guest's hooks or configuration, and leaves the working tree and the held writes alone.",
		Flags:       []cli.Flag{&cli.StringFlag{Name: "branch", Usage: "call the branch `NAME`", DefaultText: "agentbox/BOX"}, dontAskFlag()},
		Action:      fetch,
	}
}

func fetch(c *cli.Context) error {
	b, err := onlyBox(c)
	if err != nil {
		return err
	}
	all, err := openWorkspaces(b)
	defer closeWorkspaces(all)
	if err == nil && !slices.ContainsFunc(all, (*review.Workspace).HasRepository) {
		return fmt.Errorf("%s has no git repository in a guarded workspace that it can write to", b)
	}
	for _, w := range all {
		if w.HasRepository() {
			err = errors.Join(err, fetchWorkspace(c, b, w))
		}
	}
	return err
}

func fetchWorkspace(c *cli.Context, b boxes.Box, w *review.Workspace) error {
	out, s := c.App.Writer, summarize(c, []*review.Workspace{w}, nil)[0]
	if len(s.Repositories) > 0 {
		s.WriteCommits(out)
	}
	if err := w.WriteCommitted(out); err != nil {
		return err
	}
	if w.FetchNeedsConsent() && !c.Bool("yes") && !confirm(c, "\nWhat your history has counts as accepted. Import these?") {
		return errors.New("nothing was imported; answer y, or pass --yes")
	}
	results, err := w.Fetch(c.Context, cmp.Or(c.String("branch"), "agentbox/"+b.String()))
	if len(s.Commits) > 0 {
		fmt.Fprintln(out)
	}
	for _, r := range results {
		for _, ref := range r.Made {
			fmt.Fprintf(out, "%s: the %s %s is at %.12s\n", r.Repository, ref.Kind, ref.Name, ref.Object)
		}
		for _, what := range r.Left {
			fmt.Fprintf(out, "%s: left %s\n", r.Repository, what)
		}
	}
	if err == nil && !slices.ContainsFunc(results, func(r review.Fetched) bool { return len(r.Made) > 0 }) {
		fmt.Fprintf(out, "%s: no new commits\n", audit.Printable(w.Root))
	}
	if files := review.Count(slices.DeleteFunc(slices.Clone(w.Items), func(i review.Item) bool { return i.Repository != "" })); files > 0 {
		fmt.Fprintf(out, "%s: left %s to files, committed or not, which `agentbox diff %s` lists\n", audit.Printable(w.Root), plural.Count(files, "held write"), b.Arg())
	}
	for _, r := range results {
		if !r.Stuck || len(r.Made) == 0 || err != nil {
			continue
		}
		fmt.Fprintf(out, "\nTo finish in %s:\n", r.Repository)
		if w.Mode == policy.Direct {
			fmt.Fprintln(out, "  commit the edits that `git status` shows, among which are the guest's")
		}
		fmt.Fprintf(out, "  git merge %s\n  agentbox discard %s %s\n  agentbox apply %[2]s, for whatever was not committed\n", r.Made[0].Name, b.Arg(), r.Refs)
	}
	return err
}
