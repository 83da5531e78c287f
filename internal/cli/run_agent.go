package cli

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/run"
)

// planAgent gives the plan its command, and what that needs. name is empty for a command that is no agent.
func planAgent(_ *cli.Context, plan *run.Plan, name string, args []string) error {
	switch name {
	case "":
		plan.Command.Args = args
	case "shell":
		plan.Command.Args = append([]string{"sh", "-c", `exec "$(command -v bash || echo sh)" "$@"`, "sh"}, args...)
	default:
		return fmt.Errorf("there is no agent %.100q", name)
	}
	return nil
}
