// Command containerd-shim-agentbox-v1 is the containerd runtime io.containerd.agentbox.v1.
package main

import "github.com/agentbox/agentbox/shim"

func main() { shim.Main() }
