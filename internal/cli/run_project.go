package cli

import (
	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/run"
)

// planProject adds the project's own settings to the plan, before the flags.
func planProject(_ *cli.Context, _ *run.Plan) error { return nil }
