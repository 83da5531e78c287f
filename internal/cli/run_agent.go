package cli

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/agents"
	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/images"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/policy"
)

func updateFlag() cli.Flag {
	return &cli.BoolFlag{Name: "update", Usage: "install the agent's package again, to get its latest version"}
}

// planAgent adds the image, the project's registries and an agent's needs to a plan. With no name, args is the command.
func planAgent(c *cli.Context, plan *run.Plan, name string, args []string) (err error) {
	plan.DefaultImage = plan.Config.DefaultImage
	plan.EnsureImage = func(ctx context.Context, m *manager.Manager, ref string) (string, error) {
		store := images.Store{Client: m.Client(), Snapshotter: m.Snapshotter(), Proxy: plan.Config.Network.Proxy, Progress: c.App.ErrWriter}
		return store.Ensure(m.Context(ctx), ref)
	}
	var agent policy.Agent
	if name != "" {
		if agent, err = plan.Config.Agent(name); err != nil {
			return usagef(c, "%w. To run any other command, put -- before it", err)
		}
	}
	if c.Bool("update") && agent.Package == "" {
		return usagef(c, "--update is for an agent that is installed from a package")
	}
	if err := agents.CheckSettings(agent.Files); err != nil {
		return fmt.Errorf("%s: agents.%s: %w", agent.Source, agent.Name, err)
	}
	if err := offerRules(plan, agent); err != nil {
		return err
	}
	plan.Command.Args = slices.Concat(agent.Command, args)
	if name == "" {
		return nil
	}

	if err := planAgentRules(plan, agent); err != nil {
		return err
	}
	if err := planKey(c, plan, agent); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(agent.Env)) {
		plan.Command.Env = append(plan.Command.Env, key+"="+agent.Env[key])
	}
	program := &agents.Program{Agent: agent, Update: c.Bool("update"), Progress: c.App.ErrWriter,
		Registry: func(ctx context.Context) string { return callersRegistry(ctx, plan) }}
	plan.BeforeStart = append(plan.BeforeStart, func(ctx context.Context, m *manager.Manager, spec *manager.Spec) error {
		return program.Fetch(ctx, m, *spec)
	})
	plan.AfterStart = append(plan.AfterStart, func(ctx context.Context, s *manager.Sandbox, command *manager.Command) error {
		return prepareAgent(ctx, c, plan, program, s, command)
	})
	return nil
}

func judge(cfg *policy.Config, annotations map[string]string) (*policy.Policy, error) {
	return policy.New(cfg, policy.Sandbox{Annotations: annotations, HostNetwork: true})
}

// offerRules offers the registries that the project calls for, and the rules that the agent can do without.
func offerRules(plan *run.Plan, agent policy.Agent) error {
	asked, err := plan.Policy()
	if err != nil {
		return err
	}
	presets, err := agents.Registries(plan.Project.Root)
	if err != nil {
		return fmt.Errorf("look for the project's manifests: %w", err)
	}
	for _, rule := range slices.Concat(presets, agent.Optional) {
		// Beside a plain rule for the same host, it would bring nothing but warnings.
		with := maps.Clone(plan.Spec.Annotations)
		with[policy.AnnotationPrefix+"egress.allow"] += "\n" + rule
		if offered, err := judge(plan.Config, with); err == nil && len(offered.Warnings()) <= len(asked.Warnings()) {
			plan.Offer("egress.allow", rule)
		}
	}
	return nil
}

func planAgentRules(plan *run.Plan, agent policy.Agent) error {
	asked, err := plan.Policy()
	if err != nil {
		return err
	}
	for _, rule := range agent.Telemetry {
		// A denial would outweigh the user's own rule for that very host.
		if !slices.ContainsFunc(asked.Summary().Allow, func(allowed policy.Entry) bool { return allowed.Rule == rule }) {
			plan.Annotate("egress.deny", rule)
			plan.Quiet = append(plan.Quiet, rule)
		}
	}
	for _, rule := range agent.Allow {
		plan.Annotate("egress.allow", rule)
	}
	if _, err := plan.Policy(); err != nil {
		return fmt.Errorf("this host does not allow what %s needs: %w; change the host's limits, or allow in [agents.%[1]s]", agent.Name, err)
	}
	return nil
}

// callersRegistry returns the registry of the caller's npm, without any credentials, if a sandbox may install from it.
func callersRegistry(ctx context.Context, plan *run.Plan) string {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	npm := plan.Caller.Command(ctx, "npm", "config", "get", "registry", "--no-update-notifier")
	npm.Dir = "/" // Not the project, whose .npmrc a sandbox may have written.
	output, err := npm.Output()
	if err != nil {
		return "" // The host need not have npm.
	}
	registry, err := url.Parse(strings.TrimSpace(string(output)))
	if err != nil {
		return ""
	}
	registry.User = nil
	target, err := policy.ParseTarget("GET " + registry.JoinPath("npm").String())
	if err != nil {
		return ""
	}
	installer, err := judge(plan.Config, map[string]string{policy.AnnotationPrefix + "setup.allow": agents.InstallRule})
	if err != nil {
		return ""
	}
	if _, decision := installer.Check(target); !decision.Permits() {
		return ""
	}
	return registry.String()
}

// prepareAgent gives a sandbox the agent's program, its first-run files, and the caller's instructions and skills.
func prepareAgent(ctx context.Context, c *cli.Context, plan *run.Plan, program *agents.Program, s *manager.Sandbox, command *manager.Command) error {
	root, err := s.OpenRoot(ctx)
	if err != nil {
		return err
	}
	defer root.Close()
	if command.Args[0], err = program.Provide(root); err != nil {
		return err
	}
	agent := program.Agent
	if len(agent.Files)+len(agent.Copy) == 0 {
		return nil
	}
	dir, err := root.Sub(strings.TrimPrefix(s.User.Home, "/"))
	if err != nil {
		return fmt.Errorf("find the home directory in %s: %w; make it again with `agentbox run shell`, or start afresh after `agentbox rm %[1]s`", s.Spec.Name, err)
	}
	defer dir.Close()
	variables, err := placeholders(plan.Config, s.Spec.Annotations)
	if err != nil {
		return err
	}
	variables["HOME"], variables["PWD"] = s.User.Home, command.Dir
	home := agents.Home{Dir: dir, UID: s.User.UID, GID: s.User.GID, Notify: func(note string) { _, _ = fmt.Fprintln(c.App.ErrWriter, "agentbox:", note) }}
	if err := home.AddSettings(agent.Files, variables); err != nil {
		return err
	}
	return home.CopyPersonal(plan.Caller.Home(), agent.Copy, plan.Caller.AccessFiles)
}

// placeholders returns the variables that a sandbox's secrets give it.
func placeholders(cfg *policy.Config, annotations map[string]string) (map[string]string, error) {
	p, err := judge(cfg, annotations)
	if err != nil {
		return nil, err
	}
	key, err := secret.HostKey(paths.State)
	if err != nil {
		return nil, err
	}
	vault, err := secret.NewVault(key, p.Secrets())
	if err != nil {
		return nil, err
	}
	variables := map[string]string{}
	for _, s := range p.Secrets() {
		for _, name := range s.Env {
			variables[name] = vault.Placeholder(s)
		}
	}
	return variables, nil
}
