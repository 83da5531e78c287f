package cli

import (
	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/policy"
)

func revokeCommand() *cli.Command {
	return &cli.Command{
		Name:        "revoke",
		Usage:       "take destinations away from a running sandbox, and close its connections to them",
		ArgsUsage:   "BOX RULE...",
		Description: "If another rule would still let a destination through, it is denied until it is allowed again.\nThe change outlasts restarts.",
		Action:      func(c *cli.Context) error { return change(c, policy.ActionRevoke, "revoked") },
	}
}
