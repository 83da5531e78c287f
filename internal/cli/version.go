package cli

import (
	"fmt"
	"io"
	"runtime"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/version"
	"github.com/agentbox/agentbox/vmm"
)

func versionFlag() cli.Flag {
	return &cli.BoolFlag{Name: "version", Usage: "print the version of each part", DisableDefaultText: true}
}

// versionOrHelp is what runs when no command is named.
func versionOrHelp(c *cli.Context) error {
	if c.Bool("version") {
		return printVersions(c.App.Writer)
	}
	return unknownCommand(c)
}

func printVersions(out io.Writer) error {
	fmt.Fprintf(out, "%-10s %s (%s)\n", "agentbox", version.Version, runtime.Version())
	tree, err := vmm.InstalledTree()
	if err != nil {
		return err
	}
	packages, err := tree.Packages()
	if err != nil {
		return err
	}
	for _, part := range [][2]string{
		{"linux", "linux-source-6.12"}, {"qemu", "qemu-system-x86"}, {"virtiofsd", "virtiofsd"}, {"crun", "crun"}, {"mke2fs", "e2fsprogs"},
	} {
		fmt.Fprintf(out, "%-10s %s\n", part[0], packages[part[1]])
	}
	return nil
}
