package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/policy"
)

func policyCheckCommand() *cli.Command {
	return &cli.Command{
		Name:      "check",
		Usage:     "say whether a sandbox could reach a destination, and why",
		ArgsUsage: "[METHOD] TARGET",
		Description: "TARGET is a URL, or a name or address with an optional port (443 by default). Nothing is\n" +
			"looked up or dialled. The exit status is 0 if it is allowed, 1 if it is denied or would wait, and 2 if\n" +
			"the policy or the target is invalid.",
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "annotation", Aliases: []string{"a"}, Usage: "give the sandbox the annotation `KEY=VALUE`; \"io.agentbox.\" may be left out"},
			&cli.StringFlag{Name: "resolves-to", Usage: "suppose that the name leads to `ADDRESS`", DefaultText: "a public one"},
			&cli.StringFlag{Name: "push", Usage: "suppose a push of `REF`, a branch or a full ref, to the repository at TARGET; \":REF\" deletes it"},
			&cli.StringFlag{Name: "mutation", Usage: "suppose the GraphQL mutation `NAME`"},
			&cli.StringFlag{Name: "tool", Usage: "suppose a call of the MCP tool `NAME`"},
			&cli.BoolFlag{Name: "sealed", Usage: "suppose that the setup phase is over"},
			&cli.BoolFlag{Name: "host-network", Usage: "suppose that the sandbox is on the host's network"},
			&cli.StringFlag{Name: "kubernetes-namespace", Usage: "suppose that the sandbox is a pod in `NAMESPACE`"},
			jsonFlag(),
		},
		Action: policyCheck,
	}
}

// checkResult is the output of "policy check --json".
type checkResult struct {
	Verdict string `json:"verdict"`
	Host    string `json:"host"`
	Port    uint16 `json:"port"`
	Rule    string `json:"rule,omitempty"`
	Reason  string `json:"reason"`
	Fix     string `json:"fix,omitempty"`
}

func policyCheck(c *cli.Context) error {
	p, err := policyFromFlags(c)
	if err != nil {
		return &exitError{statusUsage, err}
	}
	target, err := targetFromArgs(c)
	if err != nil {
		return &exitError{statusUsage, err}
	}

	if c.Bool("sealed") {
		p = p.Sealed()
	}
	for _, warning := range p.Warnings() {
		_, _ = fmt.Fprintln(c.App.ErrWriter, "agentbox: warning:", warning)
	}

	request, d := p.Attached().Check(target)
	verdict := d.Verdict.String()
	if d.Ask {
		verdict, d.Reason = "ask", d.Reason+", so it would wait for a person"
	}
	if c.Bool("json") {
		err = printJSON(c, checkResult{verdict, request.Host(), request.Port, d.Rule, d.Reason, d.Fix.String()})
	} else {
		_, err = fmt.Fprintf(c.App.Writer, "%s %s: %s\n", verdict, request, d)
	}
	if err == nil && !d.Permits() {
		return &exitError{status: statusFailure}
	}
	return err
}

func policyFromFlags(c *cli.Context) (*policy.Policy, error) {
	cfg, err := loadConfig(c)
	if err != nil {
		return nil, err
	}
	sandbox := policy.Sandbox{
		Annotations: map[string]string{},
		HostNetwork: c.Bool("host-network"),
		Pod:         c.IsSet("kubernetes-namespace"),
		Namespace:   c.String("kubernetes-namespace"),
	}
	for _, annotation := range c.StringSlice("annotation") {
		key, value, ok := strings.Cut(annotation, "=")
		if !ok {
			return nil, fmt.Errorf("the annotation %q is not KEY=VALUE", annotation)
		}
		key = strings.TrimSpace(key)
		if !strings.Contains(strings.ToLower(key), "agentbox") {
			key = policy.AnnotationPrefix + key
		}
		if _, repeated := sandbox.Annotations[key]; repeated {
			_, _ = fmt.Fprintf(c.App.ErrWriter, "agentbox: warning: only the last %s counts, as in an engine; join lists with commas\n", key)
		}
		sandbox.Annotations[key] = value
	}
	return policy.New(cfg, sandbox)
}

func targetFromArgs(c *cli.Context) (policy.Target, error) {
	if c.NArg() != 1 && c.NArg() != 2 {
		return policy.Target{}, usagef(c, "name one TARGET, after an optional METHOD")
	}
	target, err := policy.ParseTarget(strings.Join(c.Args().Slice(), " "))
	if err != nil {
		return target, err
	}
	if err := supposeOperation(c, &target); err != nil {
		return target, err
	}
	if text := c.String("resolves-to"); text != "" {
		if !target.Name.IsValid() {
			return target, usagef(c, "--resolves-to needs a TARGET with a name")
		}
		if target.Addr, err = netip.ParseAddr(text); err != nil {
			return target, usagef(c, "--resolves-to: %q is not an address", text)
		}
	}
	if target.Node, err = gateway.NodeAddrs(); err != nil {
		return target, fmt.Errorf("list this machine's addresses: %w", err)
	}
	return target, nil
}

// supposeOperation makes target the request by which a client does what the flags say.
func supposeOperation(c *cli.Context, target *policy.Target) error {
	for _, kind := range []policy.OperationKind{policy.OpPush, policy.OpMutation, policy.OpTool} {
		name := strings.TrimSpace(c.String(string(kind)))
		switch {
		case !c.IsSet(string(kind)):
			continue
		case target.Operation.Kind != "":
			return usagef(c, "give only one of --push, --mutation and --tool")
		case name == "" || target.Protocol != policy.TCP:
			return usagef(c, "--%s needs a name, and a TARGET that speaks HTTP", kind)
		}
		target.Operation = policy.Operation{Kind: kind, Name: name}
	}
	op := &target.Operation
	if op.Kind == "" {
		return nil
	}
	if len(strings.Fields(strings.Join(c.Args().Slice(), " "))) == 1 {
		target.Method = "POST"
	}
	switch op.Kind {
	case policy.OpPush:
		if len(target.Path) < 2 {
			return usagef(c, "--push needs a TARGET that names a repository, as in github.com/acme/app")
		}
		const service = "/git-receive-pack"
		target.Path = strings.TrimSuffix(strings.TrimSuffix(target.Path, "/"), service) + service
		if !strings.HasSuffix(target.Path, ".git"+service) {
			target.Path = strings.TrimSuffix(target.Path, service) + ".git" + service
		}
		op.Old, op.New = "1", "1"
		if ref, deletes := strings.CutPrefix(op.Name, ":"); deletes {
			op.Name, op.New = ref, "0"
		}
		if !strings.HasPrefix(op.Name, "refs/") {
			op.Name = "refs/heads/" + op.Name
		}
	case policy.OpMutation:
		if len(target.Path) < 2 {
			target.Path = "/graphql"
		}
	}
	target.Path = cmp.Or(target.Path, "/")
	return nil
}
