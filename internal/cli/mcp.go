package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/mcpserver"
)

func mcpCommand() *cli.Command {
	return &cli.Command{
		Name:        "mcp",
		Usage:       "offer a new sandbox of this project to an MCP client, on standard input and output",
		Description: "The sandbox and its snapshots are removed when the client ends. Its log and its held writes stay.",
		Flags:       append(planFlags(), &cli.BoolFlag{Name: "clean-up", Hidden: true}),
		Action:      serveMCP,
	}
}

func serveMCP(c *cli.Context) (err error) {
	if c.Args().Present() {
		return usagef(c, "unexpected argument %q", c.Args().First())
	}
	m, err := manager.Connect(manager.Options{})
	if err != nil {
		return err
	}
	defer m.Close()
	ctx, restore := interruptible(c.Context)
	defer restore()
	if c.Bool("clean-up") {
		return mcpserver.CleanUp(c.Context, m, c.App.Reader, c.App.ErrWriter)
	}
	plan, err := planRun(c, "", nil)
	if err != nil {
		return err
	}

	cleanUp := exec.Command("/proc/self/exe", "mcp", "--clean-up")
	cleanUp.Args[0], cleanUp.Stderr, cleanUp.SysProcAttr = os.Args[0], c.App.ErrWriter, &syscall.SysProcAttr{Setsid: true}
	owned, err := cleanUp.StdinPipe()
	if err == nil {
		err = cleanUp.Start()
	}
	if err != nil {
		return fmt.Errorf("start the process that cleans up: %w", err)
	}
	defer func() { err = errors.Join(err, owned.Close(), cleanUp.Wait()) }()

	session := mcpserver.NewSession(m, plan, owned)
	serving, ended := context.WithCancel(ctx)
	defer ended()
	group, working := errgroup.WithContext(serving)
	group.Go(func() error {
		opened, err := session.Open(working, c.App.ErrWriter)
		if err == nil {
			printOpening(c, plan, opened, false)
		} else if serving.Err() != nil {
			return nil
		}
		return err
	})
	group.Go(func() error {
		defer ended()
		err := mcpserver.Serve(working, session, io.NopCloser(c.App.Reader), nopWriteCloser{c.App.Writer})
		if working.Err() != nil || errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
	return group.Wait()
}

type nopWriteCloser struct{ io.Writer }

func (nopWriteCloser) Close() error { return nil }
