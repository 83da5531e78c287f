package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/e2b"
	"github.com/agentbox/agentbox/internal/fleet"
	"github.com/agentbox/agentbox/internal/images"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/escape"
)

func checkAPIFlags(c *cli.Context) error {
	for _, flag := range []string{"key-file", "tls-cert", "tls-key"} {
		if c.IsSet(flag) && !c.IsSet("listen") {
			return usagef(c, "--%s is for the API; add --listen 127.0.0.1:8787", flag)
		}
	}
	switch {
	case c.IsSet("listen") && c.String("key-file") == "":
		return usagef(c, "the API needs a key; add --key-file FILE, which is made if it does not exist")
	case c.IsSet("tls-cert") != c.IsSet("tls-key"):
		return usagef(c, "give both --tls-cert and --tls-key")
	}
	return nil
}

func serveAPI(ctx context.Context, c *cli.Context) error {
	say := func(format string, args ...any) {
		fmt.Fprintln(c.App.ErrWriter, "agentbox:", escape.Text(fmt.Sprintf(format, args...)))
	}
	warn := func(err error) { say("%v", err) }
	config, err := absoluteConfigPath(c)
	if err != nil {
		return err
	}
	l, err := e2b.Listen(c.String("listen"), c.String("tls-cert"), c.String("tls-key"))
	if err != nil {
		return err
	}
	defer l.Close()
	own, err := l.Rules()
	if err != nil {
		return err
	}
	m, err := manager.Connect(manager.Options{})
	if err != nil {
		return err
	}
	defer m.Close()
	key, made, err := e2b.LoadKey(c.String("key-file"))
	if err != nil {
		return err
	} else if made {
		say("wrote a new key to %s", c.String("key-file"))
	}
	f, err := fleet.Open(ctx, fleet.Options{Manager: m, Config: config, Deny: own, Warn: warn, EnsureImage: func(ctx context.Context, ref string) (string, error) {
		cfg, err := loadConfig(c)
		if err != nil {
			return "", err
		}
		return images.Store{Client: m.Client(), Snapshotter: m.Snapshotter(), Proxy: cfg.Network.Proxy, Progress: io.Discard}.Ensure(m.Context(ctx), ref)
	}})
	if err != nil {
		return err
	}
	defer f.Close()
	say("serving the API at %s", l.URL())
	say("unlike E2B's, a sandbox here reaches only what its template's profile, or its network.allowOut, allows")
	return e2b.Serve(ctx, l, f, key, warn)
}
