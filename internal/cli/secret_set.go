package cli

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/network/secret"
)

// secretFlags are those of "secret set", and the keys that they set.
var secretFlags = []struct{ name, key, usage string }{
	{"host", "hosts", "send the secret to the hosts of `RULE`"},
	{"env", "env", "put the placeholder in `VARIABLE` (default: NAME in capitals)"},
	{"header", "headers", "swap the placeholder in `HEADER`, instead of the usual ones"},
	{"kubernetes-namespace", "kubernetes_namespaces", "let pods in `NAMESPACE` have the secret"},
}

func secretSetCommand() *cli.Command {
	command := &cli.Command{
		Name:      "set",
		Usage:     "store a secret's value, read from standard input",
		ArgsUsage: "NAME",
		Description: "The names anthropic, claude-code, openai, gemini, github and gitlab need no flags. Running\n" +
			"sandboxes use a new value from their next request.",
		Action: secretSet,
	}
	for _, f := range secretFlags {
		command.Flags = append(command.Flags, &cli.StringSliceFlag{Name: f.name, Usage: f.usage})
	}
	return command
}

func secretSet(c *cli.Context) error {
	s, err := findSecret(c)
	if err != nil {
		return err
	}
	redefined := s.defined == nil
	for _, f := range secretFlags {
		if c.IsSet(f.name) {
			s.dropIn.Keys[f.key], redefined = c.StringSlice(f.name), true
		}
	}
	file := s.ownFile
	switch {
	case s.isByHand() && redefined:
		return fmt.Errorf("the secret %q is defined in %s; change its settings there", s.name, s.defined.Source)
	case s.defined != nil && s.defined.File == "":
		return fmt.Errorf("the secret %q comes from a command, as %s says", s.name, s.defined.Source)
	case s.defined != nil:
		file = s.defined.File
	}
	if redefined {
		s.dropIn.Keys["file"] = file
		if _, err := s.dropIn.Check(); err != nil {
			return usagef(c, "%w", err)
		}
	}

	value, err := readSecret(c, s.name)
	if err != nil {
		return fmt.Errorf("read the secret from standard input: %w", err)
	}
	if err := hostconfig.WriteFile(file, []byte(value), 0o600); err != nil {
		return err
	}
	if redefined {
		if err := s.dropIn.Save(); err != nil {
			return err
		}
	}
	_, err = fmt.Fprintf(c.App.Writer, "Stored %s in %s. Give it to a sandbox with io.agentbox.secrets=%[1]s.\n", s.name, file)
	return err
}

// readSecret reads all of standard input, or from a terminal one line, unseen.
func readSecret(c *cli.Context, name string) (string, error) {
	input := io.LimitReader(c.App.Reader, secret.MaxSize+1)
	read := func() ([]byte, error) { return io.ReadAll(input) }
	if restore, ok := hideTyping(c.App.Reader); ok {
		defer restore()
		_, _ = fmt.Fprintf(c.App.ErrWriter, "Value of %s: ", name)
		read = func() ([]byte, error) { return readLine(input) }
	}
	data, err := read()
	if err != nil {
		return "", err
	}
	return secret.Clean(data)
}

// readLine turns Ctrl-C into an error, so that the terminal is restored.
func readLine(input io.Reader) ([]byte, error) {
	interrupted, lines := make(chan os.Signal, 1), make(chan []byte, 1)
	signal.Notify(interrupted, os.Interrupt)
	defer signal.Stop(interrupted)
	go func() { // a read of a terminal cannot be ended, but the command then is
		line, _ := bufio.NewReader(input).ReadBytes('\n')
		lines <- line
	}()
	select {
	case line := <-lines:
		return line, nil
	case <-interrupted:
		return nil, unix.EINTR
	}
}

// hideTyping turns a terminal's echo off, and reports whether input is one.
func hideTyping(input io.Reader) (restore func(), ok bool) {
	f, ok := input.(*os.File)
	if !ok {
		return nil, false
	}
	before, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS)
	if err != nil {
		return nil, false
	}
	hidden := *before
	hidden.Lflag = hidden.Lflag&^unix.ECHO | unix.ECHONL
	return func() { _ = unix.IoctlSetTermios(int(f.Fd()), unix.TCSETS, before) }, unix.IoctlSetTermios(int(f.Fd()), unix.TCSETS, &hidden) == nil
}
