package cli

import "github.com/urfave/cli/v2"

func policyCommand() *cli.Command {
	return &cli.Command{
		Name:  "policy",
		Usage: "examine egress policy",
		Subcommands: []*cli.Command{
			policyCheckCommand(),
			policyShowCommand(),
			policySuggestCommand(),
		},
	}
}
