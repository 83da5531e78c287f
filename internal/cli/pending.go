package cli

import (
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/network/ask"
)

func pendingCommand() *cli.Command {
	return &cli.Command{
		Name:        "pending",
		Usage:       "list the requests of a sandbox that wait for an answer",
		ArgsUsage:   "BOX",
		Description: "Requests wait only with io.agentbox.egress.mode=ask. `agentbox allow` and `agentbox approve` release them.",
		Flags:       []cli.Flag{jsonFlag()},
		Action:      pending,
	}
}

func pending(c *cli.Context) error {
	b, err := onlyBox(c)
	if err != nil {
		return err
	}
	all, err := b.Socket.Pending()
	switch {
	case err != nil:
		return about(b, err)
	case c.Bool("json"):
		return printJSON(c, all)
	case len(all) == 0:
		_, err = fmt.Fprintf(c.App.Writer, "%s: nothing is waiting\n", b)
		return err
	}
	w := tabwriter.NewWriter(c.App.Writer, 0, 0, 3, ' ', 0)
	fmt.Fprintln(w, "ID\tREQUEST\tWAITING\tDENIED IN\tRULE")
	for _, p := range all {
		fmt.Fprintf(w, "%s\t%s\t%d\t%v\t%s\n", p.ID, p.Request, p.Count, timeLeft(p), p.Rule)
	}
	return w.Flush()
}

func timeLeft(p ask.Pending) time.Duration { return max(time.Until(p.Expires), 0).Round(time.Second) }
