package cli

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/project"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/policy"
)

func trustCommand() *cli.Command {
	return &cli.Command{
		Name:        "trust",
		Usage:       "show what a project's agentbox.toml and devcontainer grant, and accept it",
		ArgsUsage:   "[DIR]",
		Description: "Neither applies until you have accepted it, nor after a change until you accept it again.",
		Flags:       []cli.Flag{dontAskFlag(), &cli.BoolFlag{Name: "revoke", Usage: "forget what you have accepted for the project"}},
		Action:      trust,
	}
}

func trust(c *cli.Context) error {
	if c.NArg() > 1 {
		return usagef(c, "name at most one directory")
	}
	who, err := caller.Get()
	if err != nil {
		return err
	}
	found, err := run.FindProject(c.Context, who, c.Args().First())
	if err != nil {
		return err
	}
	dir, out := escape.Text(found.Root), c.App.Writer
	if c.Bool("revoke") {
		if err := project.HostTrust.Revoke(who.UID, found.Root); err != nil {
			return err
		}
		fmt.Fprintf(out, "%s is no longer trusted. A sandbox that is running keeps what it has.\n", dir)
		return nil
	}
	host, err := loadConfig(c)
	if err != nil {
		return err
	}
	p, err := loadProject(c, who, host, found.Root, true)
	switch {
	case err != nil:
		return err
	case p.IsEmpty() && p.accepted.Covers(p.Config):
		fmt.Fprintf(out, "%s has nothing to accept: no %s with a setting, and no devcontainer with an image.\n", dir, project.File)
		return nil
	}
	p.show(out)
	switch {
	case p.accepted.Covers(p.Config):
		fmt.Fprintln(out, "You have accepted this already.")
	case !c.Bool("yes") && !confirm(c, "Accept this?"):
		return errors.New("nothing was accepted; answer y, or pass --yes")
	default:
		if err := p.accept(); err != nil {
			return err
		}
		fmt.Fprintln(out, "Accepted. It applies from the next `agentbox run`, until it changes.")
	}
	return nil
}

// loadedProject is a project as one user finds it.
type loadedProject struct {
	*project.Config
	uid      uint32
	grants   []project.Grant
	accepted project.Accepted
}

// loadProject reads the files once, as the caller. So what is shown is what is accepted, and what is applied.
func loadProject(c *cli.Context, who caller.Caller, host *policy.Config, dir string, wantImage bool) (p loadedProject, err error) {
	p.uid = who.UID
	err = who.AccessFiles(func() (err error) {
		p.Config, err = project.Load(dir, host, wantImage)
		return err
	})
	if err == nil {
		p.grants, err = p.Grants(host)
	}
	if err != nil {
		return p, errors.New(escape.Lines(err.Error()))
	}
	if p.Note != "" {
		fmt.Fprintln(c.App.ErrWriter, "agentbox:", escape.Text(p.Note))
	}
	p.accepted, err = project.HostTrust.Get(who.UID, dir)
	return p, err
}

func (p loadedProject) show(w io.Writer) {
	changed := ""
	if p.accepted.Version != 0 && !p.accepted.Covers(p.Config) {
		changed = " has changed since you accepted it, and now"
	}
	fmt.Fprintf(w, "The project in %s%s asks for:\n", escape.Text(p.Dir), changed)
	project.WriteGrants(w, p.grants, p.accepted.Grants)
}

func (p loadedProject) accept() error { return project.HostTrust.Accept(p.uid, p.Config, p.grants) }

func noProjectFlag() cli.Flag {
	return &cli.BoolFlag{Name: "no-project-config", Usage: "go without the project's " + project.File + " and devcontainer"}
}

// trustedProject returns what a project asks for, if the user has accepted that, or does so now at a terminal.
func trustedProject(c *cli.Context, who caller.Caller, host *policy.Config, dir string, wantImage bool) (policy.Project, error) {
	if c.Bool("no-project-config") {
		return policy.Project{}, nil
	}
	p, err := loadProject(c, who, host, dir, wantImage)
	if err != nil {
		return policy.Project{}, fmt.Errorf("%w\nTo go without the project's files, pass --no-project-config", err)
	}
	if p.accepted.Covers(p.Config) {
		return p.Project, nil
	}
	p.show(c.App.ErrWriter)
	// Input that is not a terminal is the command's, and may be anybody's text.
	if in, ok := c.App.Reader.(*os.File); ok && isTerminal(in) && isTerminal(c.App.ErrWriter) && confirmOn(c.App.ErrWriter, in, "Accept this?") {
		return p.Project, p.accept()
	}
	return policy.Project{}, errors.New("you have not accepted this; run `agentbox trust` in the project, or go without it with --no-project-config")
}
