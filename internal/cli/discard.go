package cli

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/review"
)

func discardCommand() *cli.Command {
	return &cli.Command{
		Name:        "discard",
		Usage:       "drop a sandbox's held writes",
		ArgsUsage:   "BOX [PATH...]",
		Description: "A running sandbox then sees the host's files again. It asks first if that would drop work that you have not named.",
		Flags:       []cli.Flag{dontAskFlag()},
		Action:      discard,
	}
}

func discard(c *cli.Context) error {
	b, paths, err := boxAndPaths(c)
	if err != nil {
		return err
	}
	defer mentionOtherWrites(c, b)
	all, err := openWorkspaces(b)
	defer closeWorkspaces(all)
	if err != nil {
		err = fmt.Errorf("%w; `agentbox prune %s` drops what cannot be opened", err, b.Arg())
	}
	if failure := review.SelectToDiscard(all, paths); failure != nil {
		return errors.Join(err, failure)
	}
	unexpected := false
	for _, w := range all {
		for _, loss := range w.Losses() {
			fmt.Fprintf(c.App.Writer, "This drops %s.\n", loss.What)
			unexpected = unexpected || loss.Unexpected
		}
	}
	if unexpected && !c.Bool("yes") && !confirm(c, "Discard all the same?") {
		return errors.Join(err, fmt.Errorf("nothing was discarded; answer y, or pass --yes. `agentbox fetch %s` keeps the commits", b.Arg()))
	}
	dropped := 0
	for _, w := range all {
		if failure := w.Discard(len(paths) == 0); failure != nil {
			return errors.Join(err, failure)
		}
		dropped += review.Count(w.Items)
	}
	fmt.Fprintf(c.App.Writer, "%s: discarded %s\n", b, plural.Count(dropped, "write"))
	return err
}
