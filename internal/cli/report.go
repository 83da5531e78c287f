package cli

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/verify"
	"github.com/agentbox/agentbox/internal/workspace/review"
	"github.com/agentbox/agentbox/policy"
)

func reportCommand() *cli.Command {
	return &cli.Command{
		Name:      "report",
		Usage:     "sum up what a sandbox did: commands, destinations, denials, secrets and files",
		ArgsUsage: "BOX",
		Flags:     []cli.Flag{allFlag(), &cli.BoolFlag{Name: "html", Usage: "print a self-contained page, with a timeline"}, jsonFlag()},
		Action:    printReport,
	}
}

func printReport(c *cli.Context) error {
	if c.Bool("html") && c.Bool("json") {
		return usagef(c, "choose --html or --json")
	}
	b, records, err := onlyLog(c)
	if err != nil {
		return err
	}
	rep := report.New(b.ID, b.Name, records)
	status, _ := b.Socket.Status() // One that does not answer has only its files to go by.
	rep.Phase = phaseOf(b, status, rep.Phase)
	if err := rep.MarkApproved(hostPresets(c)); err != nil {
		return err
	}
	verifications, err := verify.List(b)
	if err != nil {
		warn(c, "%v", err)
	}
	rep.Verifications = append(rep.Verifications, verifications...)
	all, err := openWorkspaces(b)
	defer closeWorkspaces(all)
	if err != nil {
		warn(c, "%v", err)
	}
	rep.MarkIgnored(ignoredIn(all))
	rep.MarkRoutine(func(f report.HeldFile) bool {
		i := slices.IndexFunc(all, func(w *review.Workspace) bool { return w.File == "" && audit.Printable(w.Root) == f.Workspace })
		return i >= 0 && all[i].IsRoutine(f.Path, f.Written, f.Removed)
	})
	for _, w := range all {
		for _, name := range w.Unlogged(records) {
			rep.Notable = append(rep.Notable, report.Line{
				Subject: path.Join(audit.Printable(w.Root), name), Detail: "flagged, and perhaps written: the log had no room to say", First: rep.Ended, Count: 1,
			})
		}
	}
	for _, s := range summarize(c, all, nil) {
		for _, commit := range s.Commits {
			rep.Commits = append(rep.Commits, report.Line{
				Subject: fmt.Sprintf("commit %.12s %s", commit.ID, commit.Subject), Detail: "flagged: " + strings.Join(commit.Paths, ", "),
				First: rep.Ended, Count: 1,
			})
		}
	}
	switch {
	case c.Bool("html"):
		return rep.WriteHTML(c.App.Writer, c.Bool("all"))
	case c.Bool("json"):
		return printJSON(c, rep)
	default:
		return rep.WriteText(c.App.Writer, c.Bool("all"))
	}
}

// hostPresets does without them if it must: a mistake in the configuration is no reason to withhold a log.
func hostPresets(c *cli.Context) []policy.Preset {
	cfg, err := loadConfig(c)
	if err != nil {
		warn(c, "cannot tell what the presets in live changes allow: %v", err)
		return nil
	}
	return cfg.Presets()
}

// ignoredIn returns a function that finds the pattern by which a file in the log is ignored.
func ignoredIn(all []*review.Workspace) func(workspace, name string) string {
	byRoot := map[string]*review.Workspace{}
	for _, w := range all {
		if w.File == "" {
			byRoot[audit.Printable(w.Root)] = w
		}
	}
	return func(workspace, name string) string {
		if w := byRoot[workspace]; w != nil {
			return w.IgnoredBy(name)
		}
		return ""
	}
}
