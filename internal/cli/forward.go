package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/service"
)

// servedVariable is set for a command that the service runs, to the service's own --config.
const servedVariable = "AGENTBOX_SERVED"

var (
	// neverServed always run as whoever typed them. Those that change the host's own files need sudo.
	neverServed = []string{"install", "uninstall", "label-node", "serve", "completion"}
	// usableUnserved run as whoever typed them if the service cannot be had.
	usableUnserved = []string{"doctor", "policy check", "preset ls", "preset show", "preset detect", "secret ls"}
)

// forwardUnprivileged makes the commands go through the service for any user but root. args is the whole command line.
func forwardUnprivileged(commands []*cli.Command, parent string, args []string) {
	for _, command := range commands {
		name, action := strings.TrimSpace(parent+" "+command.Name), command.Action
		if len(command.Subcommands) > 0 {
			forwardUnprivileged(command.Subcommands, name, args)
			continue
		}
		command.Action = func(c *cli.Context) error {
			// A configuration can name commands to run, and files are written beside it.
			isOwn := slices.Contains(neverServed, name) || configFlagValue(c) != ""
			if _, served := os.LookupEnv(servedVariable); served && isOwn {
				return fmt.Errorf("the service runs neither %s, nor anything with --config; use sudo", strings.Join(neverServed, ", "))
			}
			stdin, stdout, stderr, areFiles := streams(c)
			if isOwn || os.Geteuid() == 0 || !areFiles {
				return action(c)
			}
			client, err := service.Dial(service.Socket())
			if err != nil && slices.Contains(usableUnserved, name) {
				return action(c)
			}
			status := 0
			if err == nil {
				status, err = client.Forward(args[1:], stdin, stdout, stderr)
			}
			switch {
			case err != nil && (name == "verify" || name == "diff" && c.Bool("exit-code")): // For these, 1 is an answer.
				return &exitError{statusUsage, err}
			case status != 0:
				return &exitError{status: status}
			}
			return err
		}
	}
}

func streams(c *cli.Context) (stdin, stdout, stderr *os.File, areFiles bool) {
	stdin, _ = c.App.Reader.(*os.File)
	stdout, _ = c.App.Writer.(*os.File)
	stderr, _ = c.App.ErrWriter.(*os.File)
	return stdin, stdout, stderr, stdin != nil && stdout != nil && stderr != nil
}

// absoluteConfigPath is configPath for a process that runs in another directory.
func absoluteConfigPath(c *cli.Context) (string, error) {
	if path := configPath(c); path != "" {
		return filepath.Abs(path)
	}
	return "", nil
}
