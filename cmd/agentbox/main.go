// Command agentbox checks a host, and inspects and controls its sandboxes.
package main

import (
	"os"

	"github.com/agentbox/agentbox/internal/cli"
)

func main() { os.Exit(cli.Run(os.Args, os.Stdout, os.Stderr)) }
