package cli

import (
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/policy"
)

func policyShowCommand() *cli.Command {
	return &cli.Command{
		Name:      "show",
		Usage:     "print the policy that a running sandbox has now, and where each rule came from",
		ArgsUsage: "BOX",
		Flags:     []cli.Flag{jsonFlag()},
		Action:    policyShow,
	}
}

// shownPolicy is the output of "policy show --json".
type shownPolicy struct {
	Phase     audit.Phase `json:"phase"`
	SetupEnds time.Time   `json:"setup_ends,omitzero"`
	policy.Summary
}

func policyShow(c *cli.Context) error {
	b, err := onlyBox(c)
	if err != nil {
		return err
	}
	status, err := b.Socket.Status()
	if err != nil {
		return about(b, err)
	}
	p := shownPolicy{audit.Sealed, status.SetupEnds, status.Policy}
	until := ""
	if !p.SetupEnds.IsZero() {
		p.Phase, until = audit.Setup, ", until "+p.SetupEnds.Local().Format(time.DateTime)
	}
	if c.Bool("json") {
		return printJSON(c, p)
	}

	w := tabwriter.NewWriter(c.App.Writer, 0, 0, 3, ' ', 0)
	values := func(key string, values ...string) {
		for _, value := range values {
			fmt.Fprintf(w, "%s\t%s\n", key, value)
		}
	}
	rules := func(key string, entries []policy.Entry) {
		for _, e := range entries {
			values(key, e.Rule+"\tfrom "+e.Source)
		}
	}
	values("phase", string(p.Phase)+until)
	values("profile", p.Profiles...)
	values("egress.mode", p.Mode)
	if p.AskWhen != "" {
		values("egress.ask-when", p.AskWhen)
		values("egress.ask-timeout", p.AskTimeout)
	}
	rules("egress.allow", p.Allow)
	rules("egress.allow-private", p.AllowPrivate)
	rules("egress.deny", p.Deny)
	rules("setup.allow", p.SetupAllow)
	values("secrets", p.Secrets...)
	values("setup.secrets", p.SetupSecrets...)
	if p.Exclusive {
		values("secrets.exclusive", "true")
	}
	rules("git.push", p.Push)
	rules("mcp.tools", p.Tools)
	values("ingress", p.Ingress)
	values("workspace", string(p.Workspace.Mode))
	for _, glob := range p.Workspace.Protect {
		values("mounts.protect", glob.String())
	}
	for _, glob := range p.Workspace.Hide {
		values("mounts.hide", glob.String())
	}
	values("mounts.scratch", p.Workspace.Scratch...)
	values("mounts.cache", p.Workspace.Cache...)
	for _, setting := range [][2]string{{"ttl", p.TTL}, {"idle", p.Idle}, {"from", p.From}} {
		if setting[1] != "" {
			values(setting[0], setting[1])
		}
	}
	values("warning", p.Warnings...)
	return w.Flush()
}
