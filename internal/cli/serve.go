package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"github.com/agentbox/agentbox/internal/service"
)

// listener serves until ctx ends, and then returns nil.
type listener func(ctx context.Context) error

func serveCommand() *cli.Command {
	return &cli.Command{
		Name:        "serve",
		Usage:       "run commands for members of the group " + service.Group + ", who then need no sudo",
		Description: "systemd starts this at the first connection. Stopping it disturbs no sandbox, and no command that is running.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "socket", Usage: "listen at `PATH`", Value: service.DefaultSocket},
			&cli.BoolFlag{Name: "session", Hidden: true},
		},
		Action: serve,
	}
}

func serve(c *cli.Context) error {
	if c.Args().Present() {
		return usagef(c, "unexpected argument %q", c.Args().First())
	}
	// By its path, so that after an upgrade the new program runs each command.
	program, err := os.Executable()
	if err != nil {
		return err
	}
	if c.Bool("session") {
		return service.Session(program, servedVariable+"="+configPath(c))
	}
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM)
	defer stop()

	var listeners []listener
	socket, err := socketListener(c, program)
	if err != nil {
		return err
	}
	listeners = append(listeners, socket)

	group, ctx := errgroup.WithContext(ctx)
	for _, l := range listeners {
		group.Go(func() error { return l(ctx) })
	}
	return group.Wait()
}

// socketListener opens the group's Unix socket, unless systemd has.
func socketListener(c *cli.Context, program string) (listener, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the service runs commands as root; start it with sudo")
	}
	config, err := absoluteConfigPath(c)
	if err != nil {
		return nil, err
	}
	l, err := service.Activated()
	switch {
	case err != nil:
		return nil, err
	case l != nil && c.IsSet("socket"):
		return nil, usagef(c, "systemd has passed a socket, so --socket cannot name one; set ListenStream in agentbox.socket")
	case l == nil:
		gid, err := service.GroupID()
		if err != nil {
			return nil, err
		}
		if l, err = service.Listen(c.String("socket"), gid); err != nil {
			return nil, err
		}
	}
	fmt.Fprintf(c.App.ErrWriter, "agentbox: listening at %s\n", l.Addr())
	return func(ctx context.Context) error {
		return service.Serve(ctx, l, []string{program, "serve", "--session", "--config=" + config})
	}, nil
}
