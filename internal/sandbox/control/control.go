// Package control is the root-only socket through which the agentbox command reaches a running
// sandbox. A connection carries one request and its replies, each in JSON.
package control

import (
	"context"
	"path/filepath"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/policy"
)

const (
	// version changes only if a request changes its meaning: a shim may be older than the command.
	version    = 1
	maxRequest = 1 << 20
	patience   = 30 * time.Second
)

// Sandbox is what the socket gives access to.
type Sandbox interface {
	Status() Status
	// Flush brings the log file up to date.
	Flush() error
	Apply(policy.Change) error
	Seal() error
	Questions

	// These take as long as they take. Their context ends if the caller hangs up.
	Suspend(context.Context) error
	Resume(context.Context) error
	Save(ctx context.Context, name string, report func(Progress)) (Saved, error)
}

// Progress is how far a snapshot has come.
type Progress struct {
	Stage string `json:"stage"`
	// Bytes have been copied in all stages so far.
	Bytes int64 `json:"bytes"`
}

// Saved describes a snapshot that has just been made.
type Saved struct {
	Size int64 `json:"size"`
	// Paused is how long the sandbox's processes stood still.
	Paused time.Duration `json:"paused_ns"`
}

// Status is a sandbox's present state.
type Status struct {
	// Running is false once the VM has stopped, until the engine deletes the task.
	Running   bool `json:"running"`
	Suspended bool `json:"suspended,omitempty"`
	// Paused says why the host has paused the VM. It is empty if it has not.
	Paused string `json:"paused,omitempty"`
	// Ports are those that have been published.
	Ports []Port `json:"ports,omitempty"`
	// SetupEnds is zero outside the setup phase.
	SetupEnds time.Time      `json:"setup_ends,omitzero"`
	Policy    policy.Summary `json:"policy"`
}

type operation string

const (
	opStatus  operation = "status"
	opFlush   operation = "flush"
	opApply   operation = "apply"
	opSeal    operation = "seal"
	opSuspend operation = "suspend"
	opResume  operation = "resume"
	opSave    operation = "save"
)

func (o operation) isLong() bool { return o == opSuspend || o == opResume || o == opSave }

type request struct {
	Version   int           `json:"v"`
	Operation operation     `json:"op"`
	Change    policy.Change `json:"change,omitzero"`
	Name      string        `json:"name,omitempty"`
	Port      Port          `json:"port,omitzero"`
	Answer    ask.Answer    `json:"answer,omitempty"`
	// Guest is an encoded Operation of the agent's.
	Guest []byte `json:"guest,omitempty"`
}

type reply struct {
	Error   string        `json:"error,omitempty"`
	Status  Status        `json:"status,omitzero"`
	Saved   Saved         `json:"saved,omitzero"`
	Port    Port          `json:"port,omitzero"`
	Pending []ask.Pending `json:"pending,omitempty"`
	Idle    time.Duration `json:"idle_ns,omitempty"`
	// Progress marks a reply that more will follow.
	Progress *Progress `json:"progress,omitempty"`
}

// Socket is the path of a sandbox's socket.
type Socket string

// SocketFor returns the socket, in dir, of the container with the given key. It is named by the
// key's last part, since the whole may be too long for a socket.
func SocketFor(dir, key string) Socket {
	return Socket(filepath.Join(dir, key[strings.LastIndex(key, ".")+1:]+".sock"))
}
