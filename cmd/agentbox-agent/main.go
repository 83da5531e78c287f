// Command agentbox-agent is PID 1 of every agentbox guest.
package main

import (
	"fmt"
	"os"

	"github.com/agentbox/agentbox/agent"
)

func main() {
	// The kernel panics when PID 1 exits, which ends the VM. The host shows the console's last lines.
	fmt.Fprintln(os.Stderr, "agentbox-agent:", agent.Run())
	os.Exit(1)
}
