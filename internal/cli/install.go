package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/host/install"
	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/policy"
)

func installCommand() *cli.Command {
	return &cli.Command{
		Name:  "install",
		Usage: "register the runtime with containerd's CRI and with Docker, and set up the group agentbox and its service",
		Flags: append(registrationFlags(),
			&cli.StringSliceFlag{Name: "profile", Usage: "also register agentbox-`NAME`, a runtime that starts from that profile"},
			&cli.BoolFlag{Name: "restart", Usage: "restart the engines that need it, and fail unless they then have the runtime"},
			&cli.BoolFlag{Name: "check", Usage: "change nothing, and fail unless the running engines have the runtime"},
			&cli.StringFlag{Name: "containerd-address", Usage: "register only with the containerd at `SOCKET`"},
			&cli.BoolFlag{Name: "allow-emulation", Usage: "emulate where KVM cannot boot a guest: slower, and a weaker boundary"}),
		Action: func(c *cli.Context) error {
			host, options, err := registration(c)
			if err != nil {
				return err
			}
			if path := configPath(c); path != "" && path != policy.DefaultConfigPath {
				return usagef(c, "the runtime that install registers reads %s, so --config cannot name another file", policy.DefaultConfigPath)
			}
			if c.Bool("restart") && (c.Bool("check") || c.Bool("dry-run")) {
				return usagef(c, "--restart cannot go with --check or --dry-run, which change nothing")
			}
			if err := host.Tree.Check(); err != nil {
				return err
			}
			options.Profiles, err = profileRuntimes(c)
			if err != nil {
				return err
			}
			if c.Bool("allow-emulation") {
				options.AllowEmulationIn = policy.DefaultConfigPath
			} else if err := requireAccelerator(c, host); err != nil {
				return err
			}
			plan, err := install.Install(options)
			if err != nil {
				return fmt.Errorf("%w\nNothing was changed", err)
			}
			if c.Bool("check") {
				if len(plan.Changes) > 0 {
					return fmt.Errorf("%s is not as install leaves it; run `agentbox install --restart`", plan.Changes[0].Path)
				}
				return requireRuntime(c, plan)
			}
			if err := applyPlan(c, plan); err != nil || c.Bool("dry-run") {
				return err
			}
			// Without one, the first sandbox boots and has it made.
			host.Config, err = loadConfig(c)
			if err == nil {
				err = host.MakeTemplate()
			}
			if err != nil {
				warn(c, "could not make a template: %v", err)
			}
			if err := detectMissingPresets(c); err != nil {
				return err
			}
			if c.Bool("restart") {
				return requireRuntime(c, plan)
			}
			warnOfMissingRuntime(c, plan)
			return nil
		},
	}
}

func uninstallCommand() *cli.Command {
	return &cli.Command{
		Name:  "uninstall",
		Usage: "take the runtime out of containerd's and Docker's configuration",
		Flags: registrationFlags(),
		Action: func(c *cli.Context) error {
			_, options, err := registration(c)
			if err != nil {
				return err
			}
			plan, err := install.Uninstall(options)
			if err != nil {
				return fmt.Errorf("%w\nNothing was changed", err)
			}
			return applyPlan(c, plan)
		},
	}
}

func registrationFlags() []cli.Flag {
	return []cli.Flag{
		&cli.BoolFlag{Name: "dry-run", Usage: "show the changes, and make none"},
		&cli.StringFlag{Name: "containerd-config", Usage: "containerd's configuration `FILE`", DefaultText: install.DefaultContainerdConfig},
		&cli.StringFlag{Name: "docker-config", Usage: "Docker's configuration `FILE`", DefaultText: install.DefaultDockerConfig},
		&cli.StringFlag{Name: "link-dir", Usage: "`DIR` on containerd's PATH, for a link to the shim if it is not on it", Value: install.DefaultLinkDir},
	}
}

func registration(c *cli.Context) (host launch.Host, options install.Options, err error) {
	if c.Args().Present() {
		return host, options, usagef(c, "unexpected argument %q", c.Args().First())
	}
	// The service is no engine's business, and a Kubernetes node needs none.
	program := ""
	if !c.IsSet("containerd-address") && !c.Bool("check") {
		if program, err = os.Executable(); err != nil {
			return host, options, err
		}
	}
	host, err = launch.Installed()
	return host, install.Options{
		Program: program,
		Shim:    host.Shim(), ContainerdConfig: c.String("containerd-config"), DockerConfig: c.String("docker-config"), LinkDir: c.String("link-dir"),
		ContainerdAddress: strings.TrimPrefix(c.String("containerd-address"), "unix://"),
	}, err
}

// profileRuntimes refuses a profile that no sandbox could start with.
func profileRuntimes(c *cli.Context) (all []engine.Runtime, err error) {
	for _, name := range c.StringSlice("profile") {
		config, err := loadConfig(c)
		if err != nil {
			return nil, err
		}
		runtime, err := engine.RuntimeFor(name)
		if err == nil {
			_, err = policy.New(config, policy.Sandbox{Profile: name})
		}
		if err != nil {
			return nil, fmt.Errorf("%w\nNothing was changed", err)
		}
		all = append(all, runtime)
	}
	return all, nil
}

// requireAccelerator keeps a runtime that could start nothing from being registered.
func requireAccelerator(c *cli.Context, host launch.Host) (err error) {
	host.Config, err = loadConfig(c)
	if err != nil || host.Config.VM.AllowEmulation {
		return err
	}
	err = host.KVM().Refresh()
	switch {
	case err == nil:
		return nil
	case os.Geteuid() != 0:
		return errors.New("checking KVM needs root; run this with sudo")
	}
	return fmt.Errorf(`KVM cannot boot a guest on this host (%s).

Either turn on virtualization in the firmware, or nested virtualization if this host is a VM;
or run this again with --allow-emulation. An emulated sandbox is several times slower, and
is a weaker boundary: QEMU's makers do not support emulation as one. Nothing was changed`, launch.Brief(err))
}

func applyPlan(c *cli.Context, plan *install.Plan) error {
	out, dryRun := c.App.Writer, c.Bool("dry-run")
	for _, note := range plan.Notes {
		fmt.Fprintln(out, "Note:", note)
	}
	if len(plan.Before)+len(plan.Changes)+len(plan.After) == 0 {
		fmt.Fprintln(out, "Nothing to change.")
	}
	if err := runCommands(c, plan.Before); err != nil {
		return err
	}
	var restarts []string
	// Also after a failure, since earlier changes stand.
	defer func() {
		if len(restarts) > 0 {
			fmt.Fprintln(out, "For the changes to take effect, run:")
		}
		for _, command := range restarts {
			fmt.Fprintln(out, " ", command)
		}
	}()
	for _, change := range plan.Changes {
		heading := "Would change " + change.Path
		if !dryRun {
			backup, err := change.Apply()
			if err != nil {
				return err
			}
			heading = "Changed " + change.Path
			if backup != "" {
				heading += ", and kept the old one as " + backup
			}
		}
		fmt.Fprintln(out, heading+":")
		for _, line := range change.Diff() {
			fmt.Fprintln(out, " ", line)
		}
		if change.Restart != "" && !c.Bool("restart") {
			restarts = append(restarts, change.Restart)
		}
	}
	return runCommands(c, plan.After)
}

func runCommands(c *cli.Context, commands [][]string) error {
	for _, argv := range commands {
		if c.Bool("dry-run") {
			fmt.Fprintln(c.App.Writer, "Would run", strings.Join(argv, " "))
			continue
		}
		fmt.Fprintln(c.App.Writer, "Running", strings.Join(argv, " "))
		if err := install.Run(c.Context, argv); err != nil {
			return err
		}
	}
	return nil
}

// requireRuntime asks each running engine for the runtime, after a restart if --restart allows one.
func requireRuntime(c *cli.Context, plan *install.Plan) error {
	var failures []error
	asked := 0
	for _, e := range plan.Engines {
		err := e.Check(c.Context)
		if errors.Is(err, install.ErrNotRunning) {
			fmt.Fprintf(c.App.Writer, "Note: %v\n", err)
			continue
		}
		asked++
		if c.Bool("restart") && (e.Changed || errors.Is(err, install.ErrNeedsRestart)) {
			fmt.Fprintln(c.App.Writer, "Running", e.RestartCommand)
			err = e.Restart(c.Context)
		}
		if err == nil {
			fmt.Fprintf(c.App.Writer, "%s has the runtime.\n", e.Name)
		}
		failures = append(failures, err)
	}
	if asked == 0 && (len(plan.Engines) > 0 || !plan.WithoutCRI) {
		return errors.New("no Docker, and no containerd with CRI, is running to be asked for the runtime; start one, or name its socket with --containerd-address")
	}
	return errors.Join(failures...)
}

// warnOfMissingRuntime speaks of engines whose files were right already, but which lack the runtime.
func warnOfMissingRuntime(c *cli.Context, plan *install.Plan) {
	changed := false
	for _, e := range plan.Engines {
		if e.Changed {
			changed = true
		} else if err := e.Check(c.Context); err != nil && !errors.Is(err, install.ErrNotRunning) {
			warn(c, "%v", err)
		}
	}
	if changed {
		fmt.Fprintln(c.App.Writer, "After the restart, `agentbox install --check` asks the engines whether they have the runtime.")
	}
}
