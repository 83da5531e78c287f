package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/policy"
)

// maxShownRules keeps the policy to one line.
const maxShownRules = 10

var modeDescriptions = map[policy.WorkspaceMode]string{
	policy.Direct:   "is writable, but hooks and settings are held for review",
	policy.Review:   "has every write held for review",
	policy.ReadOnly: "is read-only",
	policy.Raw:      "is writable, with no guard and no undo",
}

// printOpening prints the policy as the shim has it, with the changes that earlier runs have left.
func printOpening(c *cli.Context, plan *run.Plan, opened *run.Opened, attached bool) {
	status, err := opened.Box().Socket.Status()
	if err != nil {
		warn(c, "cannot show the policy: %v", err)
		return
	}
	state := "continuing"
	if opened.New {
		state = "new sandbox"
	}
	fmt.Fprintf(c.App.ErrWriter, "agentbox: %s %s (%s); %s %s\n", state, opened.Spec.Name, opened.Spec.Image,
		escape.Text(plan.Project.Root), modeDescriptions[status.Policy.Workspace.Mode])
	for _, line := range policyLines(opened.Spec.Name, status, attached) {
		fmt.Fprintln(c.App.ErrWriter, "agentbox:", escape.Text(line))
	}
}

func policyLines(name string, status control.Status, attached bool) []string {
	p := status.Policy
	network := "allows " + ruleNames(name, slices.Concat(p.Allow, p.AllowPrivate))
	if len(p.SetupAllow) > 0 {
		network += ", and until the seal " + ruleNames(name, p.SetupAllow)
	}
	switch {
	case p.Mode == "audit":
		network += "; other public hosts pass too, and are logged"
	case p.Mode == "ask" && (attached || p.AskWhen != "attached"):
		network += "; other hosts wait for your answer in `agentbox approve " + name + "`"
	default:
		network += "; all else is denied"
	}
	var rest []string
	if secrets := slices.Concat(p.Secrets, p.SetupSecrets); len(secrets) > 0 {
		rest = append(rest, "secrets, which stay on the host: "+strings.Join(secrets, ", "))
	}
	if len(p.Push) == 1 && p.Push[0].Rule == "none" {
		rest = append(rest, "no pushes")
	} else if len(p.Push) > 0 {
		rest = append(rest, "pushes only to "+ruleNames(name, p.Push))
	}
	for _, port := range status.Ports {
		rest = append(rest, "port "+describePort(port))
	}
	if len(rest) == 0 {
		return []string{network}
	}
	return []string{network, strings.Join(rest, "; ")}
}

// ruleNames lists rules, with a preset's name for all of its own.
func ruleNames(box string, entries []policy.Entry) string {
	var names []string
	for _, entry := range entries {
		name := entry.Rule
		if strings.HasPrefix(entry.Source, "@") {
			name, _, _ = strings.Cut(entry.Source, " ")
		}
		if slices.Contains(names, name) {
			continue
		}
		if len(names) == maxShownRules {
			return fmt.Sprintf("%s and more (`agentbox policy show %s`)", strings.Join(names, ", "), box)
		}
		names = append(names, name)
	}
	if len(names) == 0 {
		return "no host"
	}
	return strings.Join(names, ", ")
}
