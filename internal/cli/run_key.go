package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/policy"
)

// signInDir has an empty file for each user and agent, if the user has chosen to sign in rather than store a key.
const signInDir = paths.State + "/agents/sign-in"

// planKey gives the sandbox one of the agent's secrets, and asks for one if the host has none.
func planKey(c *cli.Context, plan *run.Plan, agent policy.Agent) error {
	if len(agent.Secrets) == 0 {
		return nil
	}
	asked, err := plan.Policy()
	if err != nil {
		return err
	}
	// What a profile gives yields to the agent's preferred secret, and what the user has named does not.
	named := strings.FieldsFunc(strings.ToLower(plan.Spec.Annotations[policy.AnnotationPrefix+"secrets"]), func(r rune) bool {
		return strings.ContainsRune(",; \t\r\n\"'", r)
	})
	if key := asked.KeyOf(agent); key != nil && (!slices.Contains(agent.Secrets, key.Name) || slices.Contains(named, key.Name)) {
		return nil
	}
	for _, name := range agent.Secrets {
		if slices.ContainsFunc(plan.Config.Secrets(), func(s *policy.Secret) bool { return s.Name == name }) {
			plan.Annotate("secrets", name)
			return nil
		}
	}
	name, err := askForKey(c, plan, agent)
	if err != nil || name == "" {
		return err
	}
	plan.Annotate("secrets", name)
	plan.Config, err = loadConfig(c)
	return err
}

// askForKey returns the secret that it has stored, or "" if the user signs in instead.
func askForKey(c *cli.Context, plan *run.Plan, agent policy.Agent) (name string, err error) {
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(c.App.ErrWriter, format, args...) }
	usual, kinds := agent.SecretFor(""), "an API key"
	store := fmt.Sprintf("`agentbox secret set %s`", usual)
	if slices.Contains(agent.Secrets, "claude-code") {
		kinds += ", or the token that `claude setup-token` prints"
		store += ", or a subscription's token with `agentbox secret set claude-code`"
	}
	signsIn := filepath.Join(signInDir, fmt.Sprintf("%d-%s", plan.Caller.UID, agent.Name))
	if _, err := os.Stat(signsIn); err == nil {
		say("agentbox: %s has no key, so it keeps its own login in the sandbox; to keep that on the host, store a key with %s\n", agent.Name, store)
		return "", nil
	}
	if _, err := defineSecret(c, usual); err != nil {
		return "", fmt.Errorf("%s needs the secret %q, which this host lacks; store it with `agentbox secret set %[2]s --host HOST --env VARIABLE`", agent.Name, usual)
	}
	restore, isTerminal := hideTyping(c.App.Reader)
	if !isTerminal {
		return "", fmt.Errorf("%s has no key; store one with %s, or run this in a terminal", agent.Name, store)
	}
	say("%s has no key on this host. Paste %s.\n", agent.Name, kinds)
	say("It stays on the host, and sandboxes get only a placeholder. Or press Enter to sign in inside the sandbox, which then has the login.\nKey: ")
	line, err := readLine(io.LimitReader(c.App.Reader, secret.MaxSize+1))
	restore()
	switch {
	case err != nil || len(line) == 0:
		say("\n")
		return "", errors.New("no key was given, and nothing is stored")
	case strings.TrimSpace(string(line)) == "":
		return "", hostconfig.WriteFile(signsIn, nil, 0o600)
	}
	value, err := secret.Clean(line)
	if err != nil {
		return "", fmt.Errorf("the key is not stored: %w", err)
	}
	// No key has these, but a line from a shell's profile does.
	if strings.ContainsAny(value, ` "'`) || strings.Contains(strings.TrimRight(value, "="), "=") {
		return "", errors.New("the key is not stored, since it has a space, a quote or an equals sign; paste the key alone")
	}
	name = agent.SecretFor(value)
	s, err := defineSecret(c, name)
	if err != nil {
		return "", err
	}
	if err := hostconfig.WriteFile(s.ownFile, []byte(value), 0o600); err != nil {
		return "", err
	}
	if err := s.dropIn.Save(); err != nil {
		return "", errors.Join(err, os.Remove(s.ownFile))
	}
	say("Stored as the secret %s. `agentbox secret set %[1]s` replaces it.\n", name)
	return name, nil
}

// defineSecret returns a known service's secret, ready to be saved.
func defineSecret(c *cli.Context, name string) (*namedSecret, error) {
	s, err := secretNamed(c, name)
	if err != nil {
		return nil, err
	}
	s.dropIn.Keys["file"] = s.ownFile
	_, err = s.dropIn.Check()
	return s, err
}
