package cli

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/run/keeper"
	"github.com/agentbox/agentbox/internal/util/escape"
)

func execCommand() *cli.Command {
	return &cli.Command{
		Name:        "exec",
		Usage:       "run one more command in a sandbox, under the policy that it has",
		ArgsUsage:   "BOX -- COMMAND [ARG...]",
		Description: "A project's sandbox that has stopped is started for the command, as it last ran.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "user", Aliases: []string{"u"}, Usage: "run as `USER`, a name or uid[:gid]"},
			&cli.StringFlag{Name: "workdir", Aliases: []string{"w"}, Usage: "run in `DIR`"},
			&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, Usage: "set a variable, as `KEY=VALUE`"},
		},
		Action: execInBox,
	}
}

func attachCommand() *cli.Command {
	return &cli.Command{
		Name:        "attach",
		Usage:       "return to a sandbox's command after -d or a closed terminal",
		ArgsUsage:   "BOX",
		Description: "Shows the command's last output first. Ctrl-P Ctrl-Q detaches again. If the command has ended unseen, it shows how.",
		Action:      attachToBox,
	}
}

// findSandbox returns the sandbox that a BOX names, if agentbox itself has made it.
func findSandbox(c *cli.Context, m *manager.Manager, name string) (*manager.Sandbox, error) {
	if manager.CheckName(name) == nil {
		if s, err := m.Find(c.Context, name); !errors.Is(err, manager.ErrNotFound) {
			return s, err
		}
	}
	b, err := hostDirs.Find(c.Context, name)
	if err != nil {
		return nil, err
	}
	s, err := m.Find(c.Context, b.ID)
	if errors.Is(err, manager.ErrNotFound) || err == nil && s.Box().Key != b.Key {
		return nil, fmt.Errorf("%s has been removed, or was made by another engine, such as Docker or nerdctl; use that engine's own command", b)
	}
	return s, err
}

// withSandbox calls use with the sandbox that a BOX names.
func withSandbox(c *cli.Context, name string, use func(*manager.Manager, *manager.Sandbox) error) error {
	m, err := manager.Connect(manager.Options{})
	if err != nil {
		return err
	}
	defer m.Close()
	s, err := findSandbox(c, m, name)
	if err != nil {
		return err
	}
	return use(m, s)
}

func execInBox(c *cli.Context) error {
	operands, args := splitAtDashes(c)
	if len(operands) != 1 || len(args) == 0 {
		return usagef(c, "name a BOX and a command, as in `agentbox exec BOX -- make test`")
	}
	command := manager.Command{Args: args, Dir: c.String("workdir")}
	if command.Dir != "" && !path.IsAbs(command.Dir) {
		return usagef(c, "--workdir must be an absolute path")
	}
	who, err := caller.Get()
	if err != nil {
		return err
	}
	con := newConsole(c)
	con.equip(&command, who, false, false)
	for _, entry := range c.StringSlice("env") {
		if strings.Index(entry, "=") < 1 {
			return usagef(c, "the variable %.100q is not KEY=VALUE", entry)
		}
		command.Env = append(command.Env, entry)
	}
	return withSandbox(c, operands[0], func(m *manager.Manager, s *manager.Sandbox) error {
		ctx, restore := interruptible(c.Context)
		defer restore()
		hold, err := run.Resume(ctx, m, s)
		if err != nil {
			return interruptedOr(ctx, about(s.Box(), err))
		}
		if c.IsSet("user") {
			command.User = new(manager.User)
			*command.User, err = s.LookupUser(ctx, c.String("user"))
		}
		var client *keeper.Client
		if err == nil {
			con.startAsking(s)
			defer con.stopAsking()
			client, err = keeper.Start(m, s, command, nil, false)
		}
		if err != nil {
			_, releaseErr := hold.Release(ctx)
			return errors.Join(startError(err), releaseErr)
		}
		return con.follow(ctx, hold, client)
	})
}

func attachToBox(c *cli.Context) error {
	if c.NArg() != 1 {
		return usagef(c, "name one BOX")
	}
	return withSandbox(c, c.Args().First(), func(m *manager.Manager, s *manager.Sandbox) error {
		ctx, restore := interruptible(c.Context)
		defer restore()
		hold, err := run.Join(ctx, m, s)
		inUse := false
		if err == nil {
			var client *keeper.Client
			if client, err = attachToBest(c, s); err == nil {
				con := newConsole(c)
				con.startAsking(s)
				return con.follow(ctx, hold, client)
			}
			inUse, _ = hold.Release(ctx) // The first error says more.
		}
		if !errors.Is(err, manager.ErrNotRunning) && !errors.Is(err, keeper.ErrNoCommand) {
			return interruptedOr(ctx, err)
		}
		info, status, err := keeper.Replay(s, c.App.Writer, c.App.ErrWriter)
		if errors.Is(err, keeper.ErrNoCommand) {
			return fmt.Errorf("%s: %w; continue it with `agentbox run` in its project", s.Spec.Name, err)
		} else if err != nil {
			return err
		}
		if info.Terminal && isTerminal(c.App.Writer) {
			fmt.Fprint(c.App.Writer, resetModes)
		}
		fmt.Fprintf(c.App.ErrWriter, "agentbox: the command had ended already, with the status %d\n", status)
		printClosing(c, s, info, inUse)
		return exitWith(status)
	})
}

// attachToBest prefers a command that nobody is attached to, then a run to an exec, then a terminal, and then the oldest.
func attachToBest(c *cli.Context, s *manager.Sandbox) (*keeper.Client, error) {
	all, err := keeper.List(s)
	if err != nil {
		return nil, err
	} else if len(all) == 0 {
		return nil, keeper.ErrNoCommand
	}
	rank := func(command keeper.Command) (n int) {
		for _, lacks := range []bool{command.Attached > 0, command.Note == nil, !command.Terminal} {
			if n *= 2; lacks {
				n++
			}
		}
		return n
	}
	best := slices.MinFunc(all, func(a, b keeper.Command) int { return rank(a) - rank(b) })
	if len(all) > 1 {
		fmt.Fprintf(c.App.ErrWriter, "agentbox: of %d commands, attaching to %s\n", len(all), escape.Truncate(strings.Join(best.Args, " "), 100))
	}
	return best.Attach()
}
