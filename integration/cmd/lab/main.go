// Command lab runs a command, or a shell, in a lab with the sites ok.test and no.test.
package main

import (
	"fmt"
	"os"
	"os/exec"

	"github.com/agentbox/agentbox/integration/lab"
)

func main() {
	lab.Isolate()
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run(argv []string) error {
	l, err := lab.Start()
	if err != nil {
		return err
	}
	for _, name := range []string{"ok.test", "no.test"} {
		if _, err := l.NewSite(lab.Public, nil, name); err != nil {
			return err
		}
	}
	if err := l.Import(lab.Image{Name: "lab.test/curl:latest", Programs: []string{"/usr/bin/curl"}}); err != nil {
		return err
	}
	if len(argv) == 0 {
		argv = []string{"bash"}
	}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd.Run()
}
