package cli

import (
	"fmt"

	"github.com/urfave/cli/v2"
)

func sealCommand() *cli.Command {
	return &cli.Command{
		Name:        "seal",
		Usage:       "end a sandbox's setup phase, for good",
		ArgsUsage:   "BOX",
		Description: "Ends setup.allow and setup.secrets, and closes the connections that relied on them. The guest can\ndo the same by running /.agentbox/seal.",
		Action: func(c *cli.Context) error {
			b, err := onlyBox(c)
			if err != nil {
				return err
			}
			if err := b.Socket.Seal(); err != nil {
				return about(b, err)
			}
			_, err = fmt.Fprintf(c.App.Writer, "%s: sealed\n", b)
			return err
		},
	}
}
