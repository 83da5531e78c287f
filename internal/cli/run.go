package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/run/keeper"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/policy"
)

func runCommand() *cli.Command {
	return &cli.Command{
		Name:      "run",
		Usage:     "run an agent, a shell or any command in this project's sandbox",
		ArgsUsage: "AGENT [-- ARG...] | -- COMMAND [ARG...]",
		Description: "AGENT is claude, codex, gemini, shell, or one from the host's configuration. The sandbox stops when its last command\n" +
			"ends, and the next run continues it. Closing the terminal, or Ctrl-P Ctrl-Q, leaves the command running for `agentbox attach`.",
		Flags: append(planFlags(),
			&cli.BoolFlag{Name: "detach", Aliases: []string{"d"}, Usage: "print the sandbox's name, and leave the command running"},
			&cli.BoolFlag{Name: "rm", Usage: "use a new sandbox, and remove it afterwards"}),
		Action: runInProject,
	}
}

// planFlags are those that planRun reads.
func planFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "name", Usage: "use the sandbox `NAME`, in place of the project's own"},
		&cli.StringFlag{Name: "image", Usage: "make a new sandbox from the image `REF`"},
		&cli.StringSliceFlag{Name: "allow", Usage: "allow `RULE` too, such as example.com or @github"},
		&cli.StringSliceFlag{Name: "secret", Usage: "let the sandbox use the host's secret `NAME`"},
		&cli.BoolFlag{Name: "review", Usage: "hold every write to the project for review"},
		updateFlag(),
		&cli.StringSliceFlag{Name: "publish", Aliases: []string{"p"}, Usage: "publish `PORT`, or HOST:GUEST, on the host's loopback"},
		&cli.StringSliceFlag{Name: "annotation", Aliases: []string{"a"}, Usage: "set any annotation, as `KEY=VALUE`; the prefix may be left out"},
		noProjectFlag(),
	}
}

// splitAtDashes returns the arguments before and after the first "--".
func splitAtDashes(c *cli.Context) (before, after []string) {
	args := c.Args().Slice()
	if i := slices.Index(args, "--"); i >= 0 {
		return args[:i], args[i+1:]
	}
	return args, nil
}

// planRun returns the plan for the working directory's project, by planFlags. agent and args are as for planAgent.
func planRun(c *cli.Context, agent string, args []string) (*run.Plan, error) {
	who, err := caller.Get()
	if err != nil {
		return nil, err
	}
	cfg, err := loadConfig(c)
	if err != nil {
		return nil, err
	}
	path, err := absoluteConfigPath(c)
	if err != nil {
		return nil, err
	}
	plan, err := run.NewPlan(c.Context, who, cfg, path, ".")
	if err != nil {
		return nil, err
	}
	if err := planProject(c, plan); err != nil {
		return nil, err
	}
	if err := applyFlags(c, plan); err != nil {
		return nil, err
	}
	// Before anyone is asked for a key.
	if _, err := plan.Policy(); err != nil {
		return nil, err
	}
	plan.MarkAsked()
	return plan, planAgent(c, plan, agent, args)
}

func applyFlags(c *cli.Context, plan *run.Plan) error {
	if plan.Spec.Name = c.String("name"); c.IsSet("name") {
		if err := manager.CheckName(plan.Spec.Name); err != nil {
			return usageError(c, err, false)
		}
	}
	if c.IsSet("image") {
		if plan.Image = strings.TrimSpace(c.String("image")); plan.Image == "" {
			return usagef(c, "--image is empty")
		}
	}
	for _, text := range c.StringSlice("publish") {
		port, err := run.ParsePort(text)
		if err != nil {
			return usagef(c, "%w (an agent's own -p goes after --)", err)
		}
		plan.Ports = append(plan.Ports, port)
	}
	if c.Bool("review") {
		plan.Annotate("workspace", string(policy.Review))
	}
	for _, annotation := range c.StringSlice("annotation") {
		key, value, ok := strings.Cut(annotation, "=")
		if !ok {
			return usagef(c, "the annotation %.100q is not KEY=VALUE", annotation)
		}
		plan.Annotate(key, value)
	}
	if mode := plan.Spec.Annotations[policy.AnnotationPrefix+"workspace"]; c.Bool("review") && !strings.EqualFold(strings.TrimSpace(mode), string(policy.Review)) {
		return usagef(c, "choose --review or workspace=%.100s", mode)
	}
	for flag, key := range map[string]string{"allow": "egress.allow", "secret": "secrets"} {
		for _, value := range c.StringSlice(flag) {
			plan.Annotate(key, value)
		}
	}
	return nil
}

// runNote is what the screen at the end of a run needs from its beginning, whoever is attached by then.
type runNote struct {
	Began time.Time `json:"began"`
	// Tips are the commits that the project's refs named.
	Tips  []string `json:"tips,omitempty"`
	Quiet []string `json:"quiet,omitempty"`
}

func runInProject(c *cli.Context) error {
	operands, args := splitAtDashes(c)
	switch {
	case len(operands) > 1:
		return usagef(c, "put -- before a command or an agent's arguments, as in `agentbox run -- make test`")
	case len(operands) == 0 && len(args) == 0 || slices.Contains(operands, ""):
		return usagef(c, "name an agent, as in `agentbox run claude`, or a command, as in `agentbox run -- make test`")
	}
	agent := strings.Join(operands, "")
	m, err := manager.Connect(manager.Options{})
	if err != nil {
		return err
	}
	defer m.Close()
	plan, err := planRun(c, agent, args)
	if err != nil {
		return err
	}
	plan.Temporary = c.Bool("rm")
	detach, interactive := c.Bool("detach"), agent != "" && len(args) == 0
	con := newConsole(c)
	con.equip(&plan.Command, plan.Caller, interactive, detach)

	note := runNote{Began: time.Now(), Tips: plan.Project.Tips(c.Context), Quiet: plan.Quiet}
	ctx, restore := interruptible(c.Context)
	defer restore()
	opened, err := plan.Open(ctx, m, c.App.ErrWriter)
	if err != nil {
		return interruptedOr(ctx, err)
	}
	keeper.Forget(opened.Sandbox)
	if !detach {
		con.startAsking(opened.Sandbox)
		defer con.stopAsking()
	}
	printOpening(c, plan, opened, con.terminal != nil && !detach)
	client, err := startOrRejoin(c, m, opened, plan.Command, note, interactive && !detach)
	if err != nil {
		fmt.Fprint(c.App.ErrWriter, escape.Lines(opened.TakeNotices()))
		return errors.Join(err, opened.Abandon(ctx))
	}
	if detach {
		client.Close()
		fmt.Fprintln(c.App.Writer, opened.Spec.Name)
		_, err = opened.Release(ctx)
		return err
	}
	return con.follow(ctx, opened.Hold, client)
}

// startOrRejoin starts a command. With rejoin, it attaches to the same one instead if that has lost its terminal.
func startOrRejoin(c *cli.Context, m *manager.Manager, opened *run.Opened, command manager.Command, note runNote, rejoin bool) (*keeper.Client, error) {
	if rejoin && command.Terminal != nil {
		running, _ := keeper.List(opened.Sandbox) // Then a new one starts.
		for _, r := range running {
			if !r.Terminal || r.Attached > 0 || !slices.Equal(r.Args, command.Args) {
				continue
			}
			if client, err := r.Attach(); err == nil {
				fmt.Fprintln(c.App.ErrWriter, "agentbox: attaching to the one that is still running")
				return client, nil
			}
		}
	}
	data, err := json.Marshal(note)
	if err != nil {
		return nil, err
	}
	client, err := keeper.Start(m, opened.Sandbox, command, data, c.Bool("detach"))
	return client, startError(err)
}

// startError gives the failure to start a command the status that a shell would.
func startError(err error) error {
	const cannotRun, notFound = 126, 127
	switch {
	case err == nil:
		return nil
	case strings.Contains(err.Error(), "executable file") && strings.Contains(err.Error(), "not found"):
		return &exitError{notFound, fmt.Errorf("%w; install it in the sandbox, or choose an image that has it", err)}
	case strings.Contains(strings.ToLower(err.Error()), unix.EACCES.Error()):
		return &exitError{cannotRun, err}
	}
	return err
}

// interruptible returns a context that a signal ends, so that what has been begun can be undone.
func interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	// Otherwise a reader of the output that has gone would end this process on the spot.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	return signal.NotifyContext(ctx, unlessIgnored(unix.SIGINT, unix.SIGTERM, unix.SIGHUP)...)
}

func interruptedOr(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return &exitError{128 + int(unix.SIGINT), errors.New("interrupted")}
	}
	return err
}
