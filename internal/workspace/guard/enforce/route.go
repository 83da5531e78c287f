package enforce

import (
	"path"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/overlay"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/policy"
)

// route is where a write to a path goes.
type route struct {
	name  string
	kind  uint32
	class protect.Class
	// held is false only if the write may be made on the host.
	held bool
}

func (r route) path() overlay.Path {
	return overlay.Path{Name: r.name, Private: r.class == protect.Hidden || r.class == protect.Private, KeepBase: r.class == protect.Config}
}

func paths(routes []route) []overlay.Path {
	all := make([]overlay.Path, len(routes))
	for i, r := range routes {
		all[i] = r.path()
	}
	return all
}

// route judges a write to a path that has, or is to have, a file of the given kind. Every request
// that changes anything by name comes through here.
func (e *Enforcer) route(name string, kind uint32) (route, error) {
	r := route{name: name, kind: kind, class: e.rules.Class(name, kind), held: true}
	if e.config.Mode == policy.ReadOnly || r.class == protect.Locked || e.config.File != "" && name != e.config.File {
		return r, unix.EROFS
	}
	if err := e.beginViewForReview(name); err != nil {
		return r, err
	}
	if e.isInView(name) {
		return r, nil
	}
	onHost, err := e.store.Host.Stat(name)
	switch {
	case err != nil && !beneath.Absent(err):
		return r, err
	case err == nil && onHost.Type() != kind:
		// What is being replaced has a say too.
		if class := e.rules.Class(name, onHost.Type()); class == protect.Hidden {
			r.class = class
		} else if class != protect.Ordinary && r.class != protect.Hidden {
			r.class = protect.Protected
		}
	}
	r.held = e.config.Mode != policy.Direct || r.class != protect.Ordinary && r.class != protect.Anchor ||
		e.tree.IsHeld(name) || e.rules.Linked(&onHost) ||
		err != nil && (e.store.Shelters(name) || e.tree.IsOnlyHeld(path.Dir(name)))
	return r, nil
}

// routeName is route, for a request that takes a name away from its file.
func (e *Enforcer) routeName(name string, kind uint32) (route, error) {
	r, err := e.route(name, kind)
	if name == e.config.File || e.rules.ContainsLocked(name) {
		return r, unix.EBUSY // As for any mount point.
	}
	return r, err
}

// routeEdit is route, for a change to an existing file. If that is held, the file is copied to the store.
func (e *Enforcer) routeEdit(ref Ref, withContent bool) (route, error) {
	r, err := e.route(ref.Name, ref.Kind)
	if err == nil && r.held {
		err = e.tree.CopyUp(r.path(), withContent)
	}
	return r, err
}

// SameRoute reports whether a write goes the same way by either of two names of one file. other is
// empty if the file has lost its other name.
func (e *Enforcer) SameRoute(name, other string, kind uint32) bool {
	if e.tree.IsHeld(name) || e.config.Mode == policy.ReadOnly {
		return true
	}
	return e.isOrdinary(name, kind) && (other == "" || e.isOrdinary(other, kind))
}

// MayCache reports whether the guest may go on seeing a name for a moment after it has changed. git's state must not.
func (e *Enforcer) MayCache(name string, kind uint32) bool {
	class := e.rules.Class(name, kind)
	return class == protect.Ordinary || class == protect.Object
}

// isOrdinary reports whether writes to a path normally go to the host.
func (e *Enforcer) isOrdinary(name string, kind uint32) bool {
	return e.config.Mode == policy.Direct && e.rules.Class(name, kind) == protect.Ordinary
}
