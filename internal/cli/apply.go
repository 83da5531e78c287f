package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/internal/workspace/review"
)

func applyCommand() *cli.Command {
	return &cli.Command{
		Name:        "apply",
		Usage:       "show a sandbox's held writes, ask, and write them to the host",
		ArgsUsage:   "BOX [PATH...]",
		Description: "Writes exactly what it showed. A file that has changed on the host is refused, and stays held with all that belongs with it.",
		Flags:       []cli.Flag{dontAskFlag(), &cli.BoolFlag{Name: "allow-unseen", Usage: "also write protected content that is too large to show"}},
		Action:      apply,
	}
}

func dontAskFlag() cli.Flag {
	return &cli.BoolFlag{Name: "yes", Aliases: []string{"y"}, Usage: "do not ask"}
}

// boxAndPaths reads the arguments BOX [PATH...].
func boxAndPaths(c *cli.Context) (boxes.Box, []string, error) {
	if !c.Args().Present() {
		return boxes.Box{}, nil, usagef(c, "name a BOX")
	}
	b, err := hostDirs.Find(c.Context, c.Args().First())
	return b, c.Args().Tail(), err
}

func apply(c *cli.Context) error {
	b, paths, err := boxAndPaths(c)
	if err != nil {
		return err
	}
	defer mentionOtherWrites(c, b)
	all, openErr := openWorkspaces(b)
	defer closeWorkspaces(all)
	for _, w := range all {
		if c.Bool("allow-unseen") {
			w.AllowUnseen()
		}
	}
	if err := review.Select(all, paths); err != nil {
		return errors.Join(openErr, err)
	}
	waiting := 0
	for i, s := range summarize(c, all, nil) {
		waiting += s.Waiting()
		if s.Waiting() == 0 {
			continue
		}
		s.WriteText(c.App.Writer, true) // It shows all that it is about to write.
		if err := all[i].WritePatches(c.App.Writer); err != nil {
			return err
		}
		for _, dir := range all[i].Left() {
			fmt.Fprintf(c.App.Writer, "\nThe commits and the index in %s go on waiting, so git will see these files as edits.\n", dir)
		}
		fmt.Fprintln(c.App.Writer)
	}
	if waiting > 0 && !c.Bool("yes") && !confirm(c, "Write these to the host?") {
		return errors.New("nothing was written; answer y, or pass --yes")
	}
	_, err = b.Socket.Status()
	inUse, written := !errors.Is(err, control.ErrNotRunning), 0
	err = openErr
	for _, w := range all { // Also with nothing waiting, to finish an apply that was interrupted.
		count, failure := w.Apply(inUse)
		written, err = written+count, errors.Join(err, failure)
		for _, refs := range w.Stuck() {
			err = errors.Join(err, fmt.Errorf("`agentbox fetch %s` imports the commits as branches, for you to merge. "+
				"`agentbox discard %[1]s %s` drops them with the guest's index, and leaves its files to be applied", b.Arg(), refs))
		}
	}
	if waiting > 0 {
		fmt.Fprintf(c.App.Writer, "%s: applied %s\n", b, plural.Count(written, "write"))
	} else if err == nil {
		fmt.Fprintf(c.App.Writer, "%s: nothing is held\n", b)
	}
	return err
}

func confirm(c *cli.Context, question string) bool {
	return confirmOn(c.App.Writer, c.App.Reader, question)
}

func confirmOn(out io.Writer, in io.Reader, question string) bool {
	if file, ok := in.(*os.File); ok {
		discardTyped(file)
	}
	fmt.Fprintf(out, "%s [y/N] ", question)
	answer, _ := bufio.NewReader(in).ReadString('\n') // No answer is a no.
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}
