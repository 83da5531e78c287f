// Command lab runs a command, or a shell, in a lab with the sites ok.test, no.test and api.test.
package main

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"

	"github.com/agentbox/agentbox/integration/lab"
)

func main() {
	lab.Isolate()
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

// describeKey answers with a digest of the request's token, which shows what arrived without revealing it.
func describeKey(w http.ResponseWriter, r *http.Request) {
	token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	fmt.Fprintf(w, "api.test got a key whose SHA-256 starts with %.6x\n", sha256.Sum256([]byte(token)))
}

func run(argv []string) error {
	l, err := lab.Start()
	if err != nil {
		return err
	}
	for name, handler := range map[string]http.Handler{"ok.test": nil, "no.test": nil, "api.test": http.HandlerFunc(describeKey)} {
		if _, err := l.NewSite(lab.Public, handler, name); err != nil {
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
