package cli

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/review"
	"github.com/agentbox/agentbox/internal/workspace/undo"
)

func undoCommand() *cli.Command {
	return &cli.Command{
		Name:      "undo",
		Usage:     "return a sandbox's workspaces to how they were when it last started",
		ArgsUsage: "BOX [PATH...]",
		Description: "Shows what it will do, and asks. It leaves what the host has changed since, and can be interrupted and run again.\n" +
			"The sandbox must not be running.",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "yes", Aliases: []string{"y"}, Usage: "do not ask"},
			&cli.BoolFlag{Name: "all", Usage: "list each file, where a directory would stand for many"},
			&cli.BoolFlag{Name: "redo", Usage: "take the undo back"},
			&cli.BoolFlag{Name: "force", Usage: "also undo the host's later changes to the same files"},
			&cli.UintFlag{Name: "earlier", Usage: "undo what the sandbox did `N` starts before its last"},
		},
		Action: undoChanges,
	}
}

func undoChanges(c *cli.Context) error {
	b, paths, err := boxAndPaths(c)
	if err != nil {
		return err
	}
	if b.Socket.Running() {
		return fmt.Errorf("%s is running, and could change the files again; stop it first", b)
	}
	starts, err := undo.Starts(undo.Dir(b.Held))
	earlier := c.Uint("earlier")
	switch {
	case err != nil:
		return err
	case len(starts) == 0:
		return fmt.Errorf("%s: nothing is kept for undo; that takes a workspace in direct mode, and lasts until `agentbox prune`", b)
	case earlier >= uint(len(starts)):
		return fmt.Errorf("%s: --earlier can be at most %d, since no older start is kept", b, len(starts)-1)
	}
	plans, openErr := openPlans(starts[earlier], undo.Options{
		Paths: paths, Redo: c.Bool("redo"), Force: c.Bool("force"), Lenient: earlier > 0, Held: b.Held,
	})
	defer closePlans(plans)
	for _, typed := range paths {
		if !slices.ContainsFunc(plans, func(p *undo.Plan) bool { return p.Matched[typed] }) {
			return errors.Join(openErr, fmt.Errorf("there is nothing to undo at %s; give paths as `agentbox undo --all` lists them", escape.Text(typed)))
		}
	}
	for _, p := range plans {
		if !p.IsEmpty() {
			p.WriteText(c.App.Writer, c.Bool("all"))
			fmt.Fprintln(c.App.Writer)
		}
	}
	if slices.ContainsFunc(plans, (*undo.Plan).HasWork) {
		err = applyPlans(c, b, plans)
	} else if openErr == nil {
		fmt.Fprintf(c.App.Writer, "%s: nothing to undo\n", b)
		mentionEarlierChanges(c, b, starts, int(earlier))
	}
	if err == nil {
		err = sumUpRest(c, plans)
	}
	return errors.Join(openErr, err)
}

// openPlans returns those of a start's plans that can be opened, also with an error.
func openPlans(start string, o undo.Options) (plans []*undo.Plan, err error) {
	stores, err := undo.List(start)
	o.Lenient = o.Lenient || len(stores) > 1 // Their workspaces may overlap.
	for _, dir := range stores {
		p, failure := undo.Open(dir, o)
		if failure == nil {
			plans = append(plans, p)
		}
		err = errors.Join(err, failure)
	}
	return plans, err
}

func closePlans(plans []*undo.Plan) {
	for _, p := range plans {
		p.Close()
	}
}

func applyPlans(c *cli.Context, b boxes.Box, plans []*undo.Plan) (err error) {
	if !c.Bool("yes") && !confirm(c, "Make these changes?") {
		return errors.New("nothing was changed; answer y, or pass --yes")
	}
	total := 0
	for _, p := range plans {
		count, failure := p.Apply(c.Context)
		total, err = total+count, errors.Join(err, failure)
	}
	back := "agentbox undo --redo"
	if c.Bool("redo") {
		back = "agentbox undo"
	}
	if c.Uint("earlier") > 0 {
		back += fmt.Sprint(" --earlier ", c.Uint("earlier"))
	}
	fmt.Fprintf(c.App.Writer, "%s: undid %s; `%s %s` takes that back\n", b, plural.Count(total, "change"), back, b.Arg())
	return err
}

// sumUpRest fails if the guest has destroyed anything for good.
func sumUpRest(c *cli.Context, plans []*undo.Plan) error {
	left, lost := 0, 0
	for _, p := range plans {
		left, lost = left+p.Count(undo.Left), lost+p.Count(undo.Lost)
	}
	if left > 0 && !c.Bool("force") {
		fmt.Fprintf(c.App.Writer, "Left %s. To overwrite the host's changes too, pass --force.\n", plural.Count(left, "path"))
	}
	if lost > 0 {
		return fmt.Errorf("%s cannot be restored", plural.Count(lost, "file"))
	}
	if slices.ContainsFunc(plans, func(p *undo.Plan) bool { return p.Incomplete }) {
		return errors.New("not all changes were recorded")
	}
	return nil
}

// mentionEarlierChanges is for a user who has started the sandbox again, or another by its name, since the harm was done.
func mentionEarlierChanges(c *cli.Context, b boxes.Box, starts []string, earlier int) {
	if i := slices.IndexFunc(starts[earlier+1:], undo.HasChanges); i >= 0 {
		fmt.Fprintf(c.App.Writer, "It changed files in an earlier start; see `agentbox undo --earlier %d %s`.\n", earlier+1+i, b.Arg())
	}
	all, _ := hostDirs.List(c.Context) // This is only a hint.
	for _, other := range all {
		if other.Key == b.Key || other.ID != b.ID && (b.Name == "" || other.Name != b.Name) {
			continue
		}
		if starts, _ := undo.Starts(undo.Dir(other.Held)); slices.ContainsFunc(starts, undo.HasChanges) {
			fmt.Fprintf(c.App.Writer, "Another sandbox by that name changed files; see `agentbox undo %s`.\n", other.UniqueID())
			return
		}
	}
}

// withoutUndone takes out the records of the writes to a workspace that undo has put back. In doubt, a record stays.
func withoutUndone(records []audit.Record, b boxes.Box, w *review.Workspace) []audit.Record {
	undone := map[string]time.Time{}
	starts, _ := undo.Starts(undo.Dir(b.Held))
	for _, start := range starts { // The earliest comes last.
		stores, _ := undo.List(start)
		for _, dir := range stores {
			names, since, _ := undo.Restored(dir, undo.Workspace{Root: w.Root, File: w.File, Guest: w.Guest})
			for _, name := range names {
				undone[escape.Text(name)] = since // This matches no path that the log has cut short.
			}
		}
	}
	root := audit.Printable(w.Root)
	return slices.DeleteFunc(records, func(r audit.Record) bool {
		since, ok := undone[r.Path]
		return ok && r.Kind == audit.KindFile && r.Outcome == audit.Written && !r.Folded && r.Workspace == root && !r.Time.Before(since)
	})
}

// writeUndoPatches shows the changes that a workspace has had since the sandbox last started. Unless all is set, it
// leaves out the files that a summary would only count.
func writeUndoPatches(to io.Writer, b boxes.Box, w *review.Workspace, all bool) error {
	starts, err := undo.Starts(undo.Dir(b.Held))
	if len(starts) == 0 {
		return err
	}
	plans, err := openPlans(starts[0], undo.Options{ReadOnly: true, Only: &undo.Workspace{Root: w.Root, File: w.File, Guest: w.Guest}})
	defer closePlans(plans)
	for _, p := range plans {
		var counted map[string]bool
		if !all {
			counted = w.Counted(p.Changed())
		}
		err = errors.Join(err, p.WritePatch(to, counted))
	}
	return err
}
