package cli

import (
	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/run"
)

// planProject adds the project's own settings to the plan, before the flags.
func planProject(c *cli.Context, plan *run.Plan) error {
	own, err := trustedProject(c, plan.Caller, plan.Config, plan.Project.Root, !c.IsSet("image"))
	plan.Image, plan.Setup = own.Image, own.Setup
	for key, value := range own.Annotations {
		plan.Annotate(key, value)
	}
	return err
}
