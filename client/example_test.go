package client_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"github.com/agentbox/agentbox/client"
)

func Example() {
	ctx := context.Background()
	c := &client.Client{URL: os.Getenv("E2B_API_URL"), Key: os.Getenv("E2B_API_KEY")}
	sandbox, err := c.Create(ctx, client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer sandbox.Close()
	result, err := sandbox.Run(ctx, "echo hello from $(uname)")
	fmt.Printf("%s%d %v\n", result.Stdout, result.ExitCode, err)
	// Output:
	// hello from Linux
	// 0 <nil>
}

// A sandbox is prepared once, and others start from there.
func ExampleSandbox_Snapshot() {
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	ctx := context.Background()
	c := &client.Client{URL: os.Getenv("E2B_API_URL"), Key: os.Getenv("E2B_API_KEY")}
	first, err := c.Create(ctx, client.Options{})
	must(err)
	defer first.Close()
	must(first.WriteFile(ctx, "/tmp/notes", strings.NewReader("prepared\n")))
	must(first.Snapshot(ctx, "example"))

	second, err := c.Create(ctx, client.Options{Template: "example"})
	must(err)
	defer second.Close()
	notes, err := second.Open(ctx, "/tmp/notes")
	must(err)
	defer notes.Close()
	_, err = io.Copy(os.Stdout, notes)
	must(err)
	// Output: prepared
}
