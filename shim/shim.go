// Package shim is containerd's side of agentbox: the task service, its events, standard streams and
// OCI hooks, and the commands by which containerd starts a shim and cleans up after one.
package shim

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"

	"github.com/agentbox/agentbox/internal/sandbox/holder"
	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/internal/sandbox/network"
	"github.com/agentbox/agentbox/internal/sandbox/wiring"
	"github.com/agentbox/agentbox/internal/version"
	"github.com/agentbox/agentbox/internal/workspace/guard"
)

// runtimeName is the name by which engines ask for agentbox.
const runtimeName = "io.containerd.agentbox.v1"

// Main runs the shim's program.
func Main() {
	holder.Main()
	guard.Main()
	network.Main()
	launch.Main()
	wiring.Main()
	waitIfSpare()
	if len(os.Args) == 2 && (os.Args[1] == "-v" || os.Args[1] == "-version" || os.Args[1] == "--version") {
		fmt.Println(runtimeName, version.Version) // containerd's library would print its own version.
		return
	}
	if handled, err := startForOldContainerd(); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", runtimeName, err)
		os.Exit(1)
	} else if handled {
		return
	}

	registry.Register(&plugin.Registration{
		Type: plugins.TTRPCPlugin, ID: "task", Requires: []plugin.Type{plugins.InternalPlugin},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			sd, err := ic.GetByID(plugins.InternalPlugin, "shutdown")
			if err != nil {
				return nil, err
			}
			// The library tunes the collector for a shim that only waits. This one carries the network.
			debug.SetGCPercent(100)
			limitLog()
			return newService(ic.Context, ic.Properties[plugins.PropertyTTRPCAddress], ic.Properties[plugins.PropertyGRPCAddress], sd.(shutdown.Service))
		},
	})
	// No container process is the shim's child, so each helper is waited for by whoever started it.
	shim.RunShim(context.Background(), manager{}, func(c *shim.Config) { c.NoReaper, c.NoSubreaper = true, true })
}
