package engine

import (
	"fmt"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// Runtime is agentbox under one of its names: the profile that the name carries, or "" for none.
type Runtime string

var (
	runtimeName = lazyregexp.New(`^(?:io\.containerd\.agentbox(?:-([^.]+))?\.v1|.*/containerd-shim-agentbox(?:-([^/]+))?-v1)$`)
	validLabel  = lazyregexp.New(`^[a-z0-9]([a-z0-9-]{0,52}[a-z0-9])?$`)
)

// RuntimeFor returns the runtime that carries a profile.
func RuntimeFor(profile string) (Runtime, error) {
	if !validLabel.MatchString(profile) {
		return "", fmt.Errorf("the profile %q cannot be part of a runtime's name; rename it with only lower-case letters, digits and hyphens", profile)
	}
	return Runtime(profile), nil
}

// ParseRuntime reads a runtime's type, or the path of its shim, and reports whether it is one of agentbox's.
func ParseRuntime(name string) (Runtime, bool) {
	match := runtimeName.FindStringSubmatch(name)
	if match == nil {
		return "", false
	}
	return Runtime(match[1] + match[2]), true
}

// Handler returns the short name: Docker's --runtime, and a RuntimeClass's handler.
func (r Runtime) Handler() string {
	if r == "" {
		return "agentbox"
	}
	return "agentbox-" + string(r)
}

// Type returns containerd's name for it.
func (r Runtime) Type() string { return "io.containerd." + r.Handler() + ".v1" }

// Program returns the name under which containerd looks for its shim.
func (r Runtime) Program() string { return "containerd-shim-" + r.Handler() + "-v1" }
