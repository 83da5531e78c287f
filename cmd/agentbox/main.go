// Command agentbox runs sandboxes, inspects and controls them, and checks their host.
package main

import (
	"os"

	"github.com/agentbox/agentbox/internal/cli"
	"github.com/agentbox/agentbox/internal/run/keeper"
)

func main() {
	keeper.Main()
	os.Exit(cli.Run(os.Args, os.Stdout, os.Stderr))
}
