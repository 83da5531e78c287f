package cli

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/sandbox/control"
)

func portCommand() *cli.Command {
	return &cli.Command{
		Name:        "port",
		Usage:       "publish a running sandbox's ports on the host's loopback, or list those that are",
		ArgsUsage:   "BOX [PORT...]",
		Description: "PORT is a TCP port, or HOST:GUEST, where a HOST of 0 is any that is free. It stays published until the sandbox stops.",
		Flags:       []cli.Flag{jsonFlag()},
		Action:      publishPorts,
	}
}

func publishPorts(c *cli.Context) error {
	if !c.Args().Present() {
		return usagef(c, "name a BOX")
	}
	var wanted []run.Port
	for _, text := range c.Args().Tail() {
		port, err := run.ParsePort(text)
		if err != nil {
			return usageError(c, err, false)
		}
		wanted = append(wanted, port)
	}
	b, err := hostDirs.Find(c.Context, c.Args().First())
	if err != nil {
		return err
	}
	status, err := b.Socket.Status()
	if err == nil && !status.Running {
		err = control.ErrNotRunning
	}
	if err != nil {
		return about(b, err)
	}
	ports := []control.Port{}
	if len(wanted) == 0 {
		ports = append(ports, status.Ports...)
	}
	for _, port := range wanted {
		var published control.Port
		if published, err = b.Socket.Publish(port.Host, port.Guest); err != nil {
			break
		}
		ports = append(ports, published)
	}
	if c.Bool("json") && err == nil {
		return printJSON(c, ports)
	}
	for _, port := range ports {
		fmt.Fprintln(c.App.Writer, describePort(port))
	}
	return about(b, err)
}

func describePort(p control.Port) string { return fmt.Sprintf("%s -> %d", p.Address(), p.Guest) }
