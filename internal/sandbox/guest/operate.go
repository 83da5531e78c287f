package guest

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
)

// Operate joins a stream to an operation. agent/api/operations.proto describes those.
func (g *Guest) Operate(ctx context.Context, request *api.OperateRequest, defaults *specs.Process) (err error) {
	if request.Defaults, err = json.Marshal(defaults); err != nil {
		return err
	}
	return send(ctx, g, func(_ api.AgentClient, ctx context.Context, r *api.OperateRequest) (*emptypb.Empty, error) {
		if g.conn.ops == nil {
			return nil, errors.New("the agent has no operations")
		}
		return g.conn.ops.Operate(ctx, r)
	}, request)
}
