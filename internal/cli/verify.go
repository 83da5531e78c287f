package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/verify"
)

// statusNotRun is verify's for any failure but the command's own.
const statusNotRun = 2

func verifyCommand() *cli.Command {
	return &cli.Command{
		Name:      "verify",
		Usage:     "run a command on a clean checkout of a sandbox's work, in a fresh sandbox with no network",
		ArgsUsage: "BOX -- COMMAND [ARG…]",
		Description: "The project's setup runs first. Exits with 0 if the command succeeds, 1 if it fails, and 2 if it could not be run.\n" +
			"`agentbox report BOX` shows the result again.",
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "allow", Usage: "let the project's setup reach `RULE` too"},
			noProjectFlag(),
			&cli.BoolFlag{Name: "json", Usage: "print the result as JSON, and the command's output on standard error"},
		},
		Action: func(c *cli.Context) error {
			if c.NArg() < 2 {
				return usagef(c, "name a BOX, and after -- a command")
			}
			v, err := runVerification(c)
			if v != nil && c.Bool("json") {
				err = errors.Join(err, printJSON(c, v))
			} else if v != nil {
				fmt.Fprintf(c.App.ErrWriter, "\nVerification of %s\n", c.Args().First())
				v.WriteText(c.App.ErrWriter, false)
			}
			switch {
			case err != nil:
				return &exitError{statusNotRun, errors.New(escape.Lines(err.Error()))}
			case v.Result == report.NotRun:
				return &exitError{status: statusNotRun}
			case v.Result == report.Failed:
				return &exitError{status: statusFailure}
			}
			return nil
		},
	}
}

func runVerification(c *cli.Context) (*report.Verification, error) {
	who, err := caller.Get()
	if err != nil {
		return nil, err
	}
	m, err := manager.Connect(manager.Options{})
	if err != nil {
		return nil, err
	}
	defer m.Close()
	const need = "verify needs a sandbox that `agentbox run` has made and kept, for its image and its starting commit"
	s, err := findSandbox(c, m, c.Args().First())
	if err != nil || s.Spec.Labels[run.ProjectLabel] == "" {
		return nil, errors.Join(err, errors.New(need))
	}
	if path, _ := absoluteConfigPath(c); configFlagValue(c) != "" && path != s.Spec.Config {
		return nil, fmt.Errorf("%s last ran with another configuration, which its verification has too; leave out --config", s.Spec.Name)
	}
	root := s.Spec.Labels[run.ProjectLabel]
	job := verify.Job{
		Subject: s, Allow: c.StringSlice("allow"), Excludes: globalExcludes(c.Context, who),
		Command: c.Args().Tail(), Dir: workingDirIn(root), Stdout: c.App.Writer, Stderr: c.App.ErrWriter,
	}
	if c.Bool("json") {
		job.Stdout = c.App.ErrWriter
	}
	if job.Config, err = hostconfig.Load(s.Spec.Config); err != nil {
		return nil, err
	}
	if job.Project, err = trustedProject(c, who, job.Config, root, false); err != nil {
		return nil, err
	}
	flushLog(c, s.Box())
	ctx, stop := interruptible(c.Context)
	defer stop()
	return job.Run(ctx, m)
}

// workingDirIn returns the working directory relative to a checkout, or "." if it is elsewhere.
func workingDirIn(root string) string {
	dir, _ := syscall.Getwd() // Unlike $PWD, it has no links.
	if inside, ok := strings.CutPrefix(dir, root+"/"); ok {
		return inside
	}
	return "."
}

// globalExcludes returns the patterns that the caller's git ignores in every repository.
func globalExcludes(ctx context.Context, who caller.Caller) (patterns []byte) {
	cmd := who.Command(ctx, "git", "config", "--path", "core.excludesFile")
	cmd.Dir = "/"
	named, _ := cmd.Output() // It is not set.
	file := cmp.Or(strings.TrimSuffix(string(named), "\n"), filepath.Join(cmp.Or(who.Getenv("XDG_CONFIG_HOME"), who.Home()+"/.config"), "git/ignore"))
	_ = who.AccessFiles(func() (err error) { // As for git, there need not be one.
		patterns, err = os.ReadFile(file)
		return err
	})
	return patterns
}
