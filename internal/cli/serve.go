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
		Usage:       "run commands for members of the group " + service.Group + ", or serve the API for programs",
		Description: "systemd starts this at the first connection. Stopping it disturbs no sandbox, and no command that is running.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "socket", Usage: "listen at `PATH`", Value: service.DefaultSocket},
			&cli.StringFlag{Name: "listen", Usage: "serve E2B's API at `HOST:PORT`, and the socket only if --socket is given too"},
			&cli.StringFlag{Name: "key-file", Usage: "the API's key is in `FILE`, which is made if it does not exist"},
			&cli.StringFlag{Name: "tls-cert", Usage: "serve the API over TLS, with the certificate chain in `FILE`"},
			&cli.StringFlag{Name: "tls-key", Usage: "the certificate's private key is in `FILE`"},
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
	if err := checkAPIFlags(c); err != nil {
		return err
	}
	if !c.IsSet("listen") || c.IsSet("socket") || os.Getenv("LISTEN_FDS") != "" {
		socket, err := socketListener(c, program)
		if err != nil {
			return err
		}
		listeners = append(listeners, socket)
	}
	if c.IsSet("listen") {
		listeners = append(listeners, func(ctx context.Context) error { return serveAPI(ctx, c) })
	}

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
