package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/policy"
)

func allowCommand() *cli.Command {
	return &cli.Command{
		Name:        "allow",
		Usage:       "let a running sandbox reach more destinations",
		ArgsUsage:   "BOX RULE...",
		Description: "The rules are those of io.agentbox.egress.allow. They outlast sealing and restarts, and must be\nwithin the host's limits. Requests that wait for them go on.",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "private", Usage: "let the rules land on private addresses, as egress.allow-private does"},
			&cli.BoolFlag{Name: "push", Usage: "add the rules to git.push instead, as in github.com/acme/app:main"},
			&cli.BoolFlag{Name: "tool", Usage: "add the rules to mcp.tools instead, as in mcp.example.com:search"},
		},
		Action: func(c *cli.Context) error {
			action := policy.ActionAllow
			for flag, other := range map[string]policy.Action{"private": policy.ActionAllowPrivate, "push": policy.ActionAllowPush, "tool": policy.ActionAllowTools} {
				if c.Bool(flag) && action != policy.ActionAllow {
					return usagef(c, "give only one of --private, --push and --tool")
				} else if c.Bool(flag) {
					action = other
				}
			}
			return change(c, action, "allowed")
		},
	}
}

// change applies the rules on the command line to the sandbox that it names.
func change(c *cli.Context, action policy.Action, done string) error {
	if c.NArg() < 2 {
		return usagef(c, "name a BOX and at least one RULE")
	}
	b, err := hostDirs.Find(c.Context, c.Args().First())
	if err != nil {
		return err
	}
	// With spaces, so that a method need not be quoted together with its host.
	rules := strings.Join(c.Args().Tail(), " ")
	before, _ := b.Socket.Status() // It is only for the warnings, and must not stand in the way of a revocation.
	if err := b.Socket.Apply(policy.Change{Action: action, Rules: rules}); err != nil {
		return about(b, err)
	}
	after, _ := b.Socket.Status()
	for _, warning := range after.Policy.Warnings {
		if !slices.Contains(before.Policy.Warnings, warning) {
			warn(c, "%s", warning)
		}
	}
	_, err = fmt.Fprintf(c.App.Writer, "%s: %s %s\n", b, done, rules)
	return err
}
