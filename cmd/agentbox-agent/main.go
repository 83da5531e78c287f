// Command agentbox-agent is PID 1 of every agentbox guest. Under the name seal, it is the command
// with which a container ends its setup phase.
package main

import (
	"fmt"
	"os"
	"path"

	"github.com/agentbox/agentbox/agent"
	"github.com/agentbox/agentbox/agent/api"
)

func main() {
	if self, _ := os.Executable(); self == api.SealPath || path.Base(os.Args[0]) == path.Base(api.SealPath) {
		os.Exit(seal())
	}
	// The kernel panics when PID 1 exits, which ends the VM. The host shows the console's last lines.
	fmt.Fprintln(os.Stderr, "agentbox-agent:", agent.Run())
	os.Exit(1)
}

func seal() int {
	if len(os.Args) == 2 && os.Args[1] == api.IdleFlag {
		agent.Idle()
		return 0
	}
	if len(os.Args) > 1 {
		fmt.Fprintf(os.Stderr, "usage: %s\nEnds the sandbox's setup phase, for good.\n", api.SealPath)
		return 2
	}
	if err := agent.Seal(); err != nil {
		fmt.Fprintln(os.Stderr, "seal:", err)
		return 1
	}
	return 0
}
