package mirrors

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/host/caller"
)

// account is the user whose package managers are asked. Root usually has no settings of its own.
type account struct{ caller.Caller }

// ask runs the first of some programs that is installed, and returns its output.
func (a account) ask(ctx context.Context, programs []string, args ...string) (string, error) {
	i := slices.IndexFunc(programs, func(program string) bool { _, err := a.LookPath(program); return err == nil })
	if i < 0 {
		return "", fmt.Errorf("%s is not installed", programs[0])
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	cmd := a.Command(ctx, programs[i], args...)
	// Not the working directory, whose .npmrc a sandbox may have written.
	cmd.Dir = "/"
	cmd.Env = append(cmd.Env, "GOTOOLCHAIN=local", "npm_config_update_notifier=false", "PIP_DISABLE_PIP_VERSION_CHECK=1")
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w", programs[i], strings.Join(args, " "), err)
	}
	return string(output), nil
}
