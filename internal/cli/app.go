// Package cli is the agentbox command. Each of its commands has a file.
package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/policy"
)

// Exit statuses other than success.
const (
	statusFailure = 1
	statusUsage   = 2
)

func commands() []*cli.Command {
	return []*cli.Command{
		runCommand(),
		execCommand(),
		attachCommand(),
		portCommand(),
		stopCommand(),
		rmCommand(),
		doctorCommand(),
		installCommand(),
		uninstallCommand(),
		labelNodeCommand(),
		serveCommand(),
		mcpCommand(),
		completionCommand(),
		psCommand(),
		logCommand(),
		reportCommand(),
		allowCommand(),
		revokeCommand(),
		pendingCommand(),
		approveCommand(),
		watchCommand(),
		sealCommand(),
		suspendCommand(),
		resumeCommand(),
		snapshotCommand(),
		diffCommand(),
		applyCommand(),
		discardCommand(),
		fetchCommand(),
		undoCommand(),
		verifyCommand(),
		trustCommand(),
		pruneCommand(),
		policyCommand(),
		presetCommand(),
		secretCommand(),
	}
}

// Run runs the command line args, which starts with the program's name, and
// returns the exit status.
func Run(args []string, stdout, stderr io.Writer) int {
	return runWithInput(args, os.Stdin, stdout, stderr)
}

func runWithInput(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	app := &cli.App{
		Name:                      "agentbox",
		Usage:                     "run containers in microVMs, with egress denied unless allowed",
		Commands:                  commands(),
		Flags:                     []cli.Flag{configFlag(), versionFlag()},
		Action:                    versionOrHelp,
		OnUsageError:              usageError,
		Reader:                    stdin,
		Writer:                    stdout,
		ErrWriter:                 stderr,
		DisableSliceFlagSeparator: true, // a list of rules has commas of its own
		ExitErrHandler:            func(*cli.Context, error) {},
	}
	prepare(app.Commands)
	forwardUnprivileged(app.Commands, "", args)

	err := app.Run(flagsFirst(app, args))
	if err == nil {
		return 0
	}
	if err.Error() != "" {
		_, _ = fmt.Fprintln(stderr, "agentbox:", err)
	}
	// Not cli.ExitCoder, which the failure of any child process would satisfy.
	if exit, ok := errors.AsType[*exitError](err); ok {
		return exit.status
	}
	return statusFailure
}

// exitError is an error with an exit status of its own. Without a cause, it ends
// the command silently.
type exitError struct {
	status int
	cause  error
}

func (e *exitError) Error() string {
	if e.cause == nil {
		return ""
	}
	return e.cause.Error()
}

func configFlag() cli.Flag {
	return &cli.StringFlag{Name: "config", Usage: "read the host's configuration from `FILE`", DefaultText: policy.DefaultConfigPath}
}

// configPath returns the --config of this command, or of the service that runs it, or "".
func configPath(c *cli.Context) string { return cmp.Or(configFlagValue(c), os.Getenv(servedVariable)) }

// configFlagValue returns the value of --config, wherever it was given, or "".
func configFlagValue(c *cli.Context) string {
	for _, level := range c.Lineage() {
		if path := level.String("config"); path != "" {
			return path
		}
	}
	return ""
}

func loadConfig(c *cli.Context) (*policy.Config, error) { return hostconfig.Load(configPath(c)) }

func jsonFlag() cli.Flag { return &cli.BoolFlag{Name: "json", Usage: "print JSON"} }

func allFlag() cli.Flag {
	return &cli.BoolFlag{Name: "all", Aliases: []string{"a"}, Usage: "list ignored files and caches too, and cut no list short"}
}

func printJSON(c *cli.Context, v any) error {
	encoder := json.NewEncoder(c.App.Writer)
	encoder.SetIndent("", "  ")
	return encoder.Encode(v)
}
