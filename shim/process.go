package shim

import (
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/sandbox"
)

// statusKilled is the exit status of a process that SIGKILL ended.
const statusKilled = 137

// process is a container's first process or an exec, as containerd sees it.
type process struct {
	// execID is empty for the first process.
	execID string
	paths  stdioPaths
	stdio  *stdio
	// spec is an exec's, kept until it starts.
	spec *specs.Process
	// starting is held from the call that starts the process until its event is out, so that an exit
	// cannot be published first.
	starting chan struct{}
	// stopped is closed once the exit has been published.
	stopped chan struct{}

	// container.mu guards these.
	status tasktypes.Status
	guest  *sandbox.Process
	exit   exit
}

func newProcess(execID string, paths stdioPaths) *process {
	return &process{
		execID: execID, paths: paths, status: tasktypes.Status_CREATED,
		starting: make(chan struct{}, 1), stopped: make(chan struct{}),
	}
}

// close ends the process's streams. No Start may be under way.
func (p *process) close() {
	if p.guest != nil {
		p.guest.Close()
	}
	if p.stdio != nil {
		p.stdio.close()
	}
}
