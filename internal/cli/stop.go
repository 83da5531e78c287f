package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/held"
)

func stopCommand() *cli.Command {
	return &cli.Command{
		Name:      "stop",
		Usage:     "end a sandbox's commands and its VM, and keep its files",
		ArgsUsage: "BOX...",
		Flags:     []cli.Flag{&cli.UintFlag{Name: "time", Aliases: []string{"t"}, Value: 10, Usage: "kill it `SECONDS` after SIGTERM"}},
		Action: onEachSandbox(func(c *cli.Context, m *manager.Manager, s *manager.Sandbox) (string, error) {
			if s.Spec.Labels[run.ProjectLabel] == "" && !run.IsTemporary(s) {
				return "", fmt.Errorf("%s is a program's sandbox, whose files would not outlast a stop; pause it through the API, or run `agentbox rm -f %[1]s`", s.Spec.Name)
			}
			const longest = 24 * 60 * 60
			return "stopped", run.Stop(c.Context, m, s, time.Duration(min(c.Uint("time"), longest))*time.Second)
		}),
	}
}

func rmCommand() *cli.Command {
	return &cli.Command{
		Name:        "rm",
		Usage:       "remove a sandbox, with its home directory and all that was installed in it",
		ArgsUsage:   "BOX...",
		Description: "The project is not touched. The sandbox's log, held writes and what is kept for undo stay until `agentbox prune`.",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "force", Aliases: []string{"f"}, Usage: "kill it if it is running"}},
		Action: onEachSandbox(func(c *cli.Context, m *manager.Manager, s *manager.Sandbox) (string, error) {
			err := run.Remove(c.Context, m, s, c.Bool("force"))
			if errors.Is(err, manager.ErrRunning) {
				return "", fmt.Errorf("%s is running; end it with `agentbox stop %[1]s`, or pass -f", s.Spec.Name)
			}
			if waiting, _ := held.Count(s.Box().Held); waiting > 0 { // diff says what cannot be read.
				return fmt.Sprintf("removed, with %s still held; see `agentbox diff %s`", plural.Count(waiting, "write"), s.Box().UniqueID()), err
			}
			return "removed", err
		}),
	}
}

// onEachSandbox returns the action of a command that does something to each BOX, and says so. It goes on past a failure.
func onEachSandbox(do func(*cli.Context, *manager.Manager, *manager.Sandbox) (done string, err error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		if !c.Args().Present() {
			return usagef(c, "name a BOX")
		}
		m, err := manager.Connect(manager.Options{})
		if err != nil {
			return err
		}
		defer m.Close()
		var failures error
		for _, name := range c.Args().Slice() {
			s, err := findSandbox(c, m, name)
			// A slip that is the start of some sandbox's name must not end that one.
			if err == nil && name != s.Spec.Name && name != s.Box().Key {
				err = fmt.Errorf("no sandbox has the name %q; to mean %s, write that in full", name, s.Spec.Name)
			}
			done := ""
			if err == nil {
				done, err = do(c, m, s)
			}
			if err == nil {
				fmt.Fprintf(c.App.Writer, "%s: %s\n", s.Spec.Name, done)
			}
			failures = errors.Join(failures, err)
		}
		return failures
	}
}
