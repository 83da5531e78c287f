package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/policy"
)

func secretCommand() *cli.Command {
	return &cli.Command{
		Name:  "secret",
		Usage: "manage the credentials that sandboxes can use but not read",
		Subcommands: []*cli.Command{
			secretSetCommand(),
			{Name: "ls", Aliases: []string{"list"}, Usage: "list the secrets, never their values", Flags: []cli.Flag{jsonFlag()}, Action: secretList},
			{Name: "rm", Aliases: []string{"remove"}, Usage: "remove a secret", ArgsUsage: "NAME", Action: secretRemove},
		},
	}
}

// listedSecret is an entry in the output of "secret ls --json".
type listedSecret struct {
	Name    string   `json:"name"`
	Hosts   []string `json:"hosts"`
	Env     []string `json:"env"`
	File    string   `json:"file,omitempty"`
	Command string   `json:"command,omitempty"` // without its arguments, which may be secret too
	Problem string   `json:"problem,omitempty"`
}

func secretList(c *cli.Context) error {
	cfg, err := loadConfig(c)
	if err != nil {
		return err
	}
	listed, rows := []listedSecret{}, [][]string{{"SECRET", "HOSTS", "VARIABLES", "FROM", "STATE"}}
	for _, s := range cfg.Secrets() {
		entry := listedSecret{Name: s.Name, Hosts: s.Hosts(), Env: s.Env, File: s.File}
		state := "ok"
		if s.File == "" {
			entry.Command, state = s.Command[0], "run when needed"
		} else if err := secret.CheckFile(s.File); err != nil {
			entry.Problem = err.Error()
		}
		listed = append(listed, entry)
		rows = append(rows, []string{s.Name, strings.Join(entry.Hosts, ","), strings.Join(s.Env, ","), entry.File + entry.Command, cmp.Or(entry.Problem, state)})
	}
	if c.Bool("json") {
		return printJSON(c, listed)
	}
	return printColumns(c, rows)
}

// namedSecret is the secret that a command's argument names.
type namedSecret struct {
	name    string
	defined *policy.Secret // nil if it is not
	dropIn  *hostconfig.DropIn
	// ownFile is where "secret set" keeps a value.
	ownFile string
}

func findSecret(c *cli.Context) (*namedSecret, error) {
	if c.NArg() != 1 {
		return nil, usagef(c, "give one NAME; a value is only ever read from standard input")
	}
	return secretNamed(c, c.Args().First())
}

func secretNamed(c *cli.Context, name string) (*namedSecret, error) {
	cfg, err := loadConfig(c)
	if err != nil {
		return nil, err
	}
	s := &namedSecret{name: strings.ToLower(name)}
	if i := slices.IndexFunc(cfg.Secrets(), func(other *policy.Secret) bool { return other.Name == s.name }); i >= 0 {
		s.defined = cfg.Secrets()[i]
	}
	s.dropIn, err = hostconfig.OpenDropIn(configPath(c), "secrets", s.name)
	if err != nil {
		return nil, err
	}
	s.ownFile, err = filepath.Abs(filepath.Join(hostconfig.DropInDir(configPath(c)), "..", "secrets", s.name))
	return s, err
}

// isByHand reports whether a person wrote the secret's definition.
func (s *namedSecret) isByHand() bool { return s.defined != nil && s.defined.Source != s.dropIn.Path }

func secretRemove(c *cli.Context) error {
	s, err := findSecret(c)
	switch {
	case err != nil:
		return err
	case s.defined == nil:
		return fmt.Errorf("there is no secret %q", s.name)
	case s.isByHand() && s.defined.File != s.ownFile:
		return fmt.Errorf("the secret %q is defined in %s; remove it there", s.name, s.defined.Source)
	}
	for _, path := range []string{s.ownFile, s.dropIn.Path} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if s.isByHand() {
		_, err = fmt.Fprintf(c.App.Writer, "Removed the value of %s. Its definition is still in %s.\n", s.name, s.defined.Source)
	}
	return err
}
