package enforce

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/overlay"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/policy"
)

// Event is something that the guest did to a file.
type Event struct {
	// Path is relative to the workspace. It is in bytes, since it need not be UTF-8.
	Path    []byte        `json:"path"`
	Action  string        `json:"action"`
	Outcome audit.Outcome `json:"outcome"`
	// Protected says that the path is one that the host may run unasked.
	Protected bool `json:"protected,omitempty"`
	// Error is why a write was refused.
	Error string `json:"error,omitempty"`
	// Override marks an event that has only a Path, and is not for the log. The guard has changed what it holds there, so
	// the guest may now find something other than what it wrote.
	Override bool `json:"override,omitempty"`
}

// Errno returns the number by which the guest learns of an error, or zero for nil.
func Errno(err error) unix.Errno {
	if err == nil {
		return 0
	}
	if beneath.Absent(err) {
		return unix.ENOENT // The kernel has checked the types, so the host has changed one since.
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.EIO
}

// report emits the event for a change that ended with err, unless it is of no interest or reconciling
// will report it.
func (e *Enforcer) report(r route, action string, err error) {
	event := Event{Path: []byte(r.name), Action: action, Outcome: audit.Written}
	switch {
	case errors.Is(err, unix.EROFS) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EXDEV) || errors.Is(err, overlay.ErrOverLimit):
		event.Outcome, event.Error = audit.Refused, Errno(err).Error()
	case err != nil || r.kind == unix.S_IFDIR || r.path().Private || r.class == protect.Lock || r.class.Judged() && e.config.Mode == policy.Direct:
		return
	case r.held && e.config.Mode == policy.Direct && e.isInView(r.name):
		return // The change that began the view has been reported.
	case r.held:
		event.Outcome, event.Protected = audit.Held, r.class == protect.Protected
	}
	e.emit(event)
}

// reportJudged emits the event for a change to a file that is judged by content.
func (e *Enforcer) reportJudged(name string, class protect.Class, action string, outcome audit.Outcome) {
	if class.Judged() {
		e.emit(Event{Path: []byte(name), Action: action, Outcome: outcome, Protected: outcome == audit.Held})
	}
}
