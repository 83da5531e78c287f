// Package control is the root-only socket through which the agentbox command reaches a running
// sandbox. A connection carries one request and its reply, each in JSON.
package control

import (
	"path/filepath"
	"strings"
	"time"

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
}

// Status is a sandbox's present state.
type Status struct {
	// Running is false once the VM has stopped, until the engine deletes the task.
	Running bool `json:"running"`
	// SetupEnds is zero outside the setup phase.
	SetupEnds time.Time      `json:"setup_ends,omitzero"`
	Policy    policy.Summary `json:"policy"`
}

type operation string

const (
	opStatus operation = "status"
	opFlush  operation = "flush"
	opApply  operation = "apply"
	opSeal   operation = "seal"
)

type request struct {
	Version   int           `json:"v"`
	Operation operation     `json:"op"`
	Change    policy.Change `json:"change,omitzero"`
}

type reply struct {
	Error  string `json:"error,omitempty"`
	Status Status `json:"status,omitzero"`
}

// Socket is the path of a sandbox's socket.
type Socket string

// SocketFor returns the socket, in dir, of the container with the given key. It is named by the
// key's last part, since the whole may be too long for a socket.
func SocketFor(dir, key string) Socket {
	return Socket(filepath.Join(dir, key[strings.LastIndex(key, ".")+1:]+".sock"))
}
