package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
)

func pruneCommand() *cli.Command {
	return &cli.Command{
		Name:        "prune",
		Usage:       "remove the old logs and state of sandboxes that are not running",
		Description: "A container's seal and live rules stay for as long as its engine has the container.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "older-than", Value: "7d", Usage: "keep what was written in the last `AGE`, such as 90m, 30d or 0"},
			&cli.BoolFlag{Name: "dry-run", Usage: "only list the files"},
			jsonFlag(),
		},
		Action: prune,
	}
}

func prune(c *cli.Context) error {
	if c.Args().Present() {
		return usagef(c, "prune takes no arguments")
	}
	age, ok := parseAge(c.String("older-than"))
	if !ok {
		return usagef(c, "--older-than: %q is not an age such as 90m or 30d", c.String("older-than"))
	}
	removed, err := hostDirs.Prune(c.Context, time.Now().Add(-age), c.Bool("dry-run"))
	if c.Bool("json") {
		return errors.Join(err, printJSON(c, append([]string{}, removed...)))
	}
	verb := "removed"
	if c.Bool("dry-run") {
		verb = "would remove"
	}
	for _, path := range removed {
		fmt.Fprintln(c.App.Writer, verb, path)
	}
	return err
}

func parseAge(text string) (time.Duration, bool) {
	if days, ok := strings.CutSuffix(text, "d"); ok {
		n, err := strconv.ParseUint(days, 10, 16)
		return time.Duration(n) * 24 * time.Hour, err == nil
	}
	age, err := time.ParseDuration(text)
	return age, err == nil && age >= 0
}
