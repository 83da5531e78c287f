package run

import (
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/agentbox/agentbox/internal/manager"
)

// identityFile is git's lesser global file, so whatever the guest sets in ~/.gitconfig or in the repository wins.
const identityFile = ".config/git/config"

var gitQuoter = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// gitIdentity returns a git configuration with the name and email that the caller's commits in the project would have.
func (p *Plan) gitIdentity(ctx context.Context) string {
	config := ""
	for _, key := range []string{"name", "email"} {
		value := p.Caller.Getenv("GIT_AUTHOR_" + strings.ToUpper(key))
		if value == "" {
			cmd := p.Caller.Command(ctx, "git", "config", "--get", "user."+key)
			cmd.Dir = p.Project.Root
			out, _ := cmd.Output() // It is not set, or there is no git.
			value = strings.TrimSuffix(string(out), "\n")
		}
		if value != "" {
			config += fmt.Sprintf("\t%s = \"%s\"\n", key, gitQuoter.Replace(value))
		}
	}
	if config == "" {
		return ""
	}
	return "# agentbox writes this file at each run. Put your own settings in ~/.gitconfig.\n[user]\n" + config
}

func (p *Plan) writeGitIdentity(ctx context.Context, s *manager.Sandbox, _ *manager.Command) error {
	config := p.gitIdentity(ctx)
	if config == "" {
		return nil
	}
	root, err := s.OpenRoot(ctx)
	if err != nil {
		return err
	}
	defer root.Close()
	name := path.Join(s.User.Home, identityFile)[1:]
	if old, _ := root.ReadFile(name, int64(len(config))); string(old) == config {
		return nil
	}
	if err := manager.WriteFile(root, name, []byte(config), 0o644, s.User); err != nil {
		return fmt.Errorf("give the sandbox your name for git: %w; remove what is in the way of ~/%s with `agentbox exec %s`", err, identityFile, s.Spec.Name)
	}
	return nil
}
