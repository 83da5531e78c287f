// Package policy turns a sandbox's annotations and the host's configuration
// into verdicts.
//
// It is pure: it does no I/O and reads no clock. Input is parsed once, by
// [ParseConfig] and [New], and [Policy.Decide] then answers every question, so
// what is enforced, what is logged and what "agentbox policy check" prints
// cannot disagree.
package policy

// Sandbox is what the container engine says of a sandbox.
type Sandbox struct {
	// Annotations are those of the OCI spec. Keys outside "io.agentbox." are
	// ignored.
	Annotations map[string]string
}

// Policy is what one sandbox may do. It is immutable, and so safe for
// concurrent use.
type Policy struct {
	vm VMRequest

	allow, allowPrivate, deny *index
}

// VMRequest is the size of VM that a sandbox asked for. A field is zero where
// it did not ask.
type VMRequest struct {
	CPUs         int
	Memory, Disk Size
}

// New returns the policy of sandbox s on a host configured by cfg. An error
// names the annotation, the part of it that is wrong and, where there is one,
// the nearest valid spelling.
func New(_ *Config, s Sandbox) (*Policy, error) {
	set, err := parseAnnotations(s.Annotations)
	if err != nil {
		return nil, err
	}
	return &Policy{
		vm:           set.vm,
		allow:        newIndex(set.allow),
		allowPrivate: newIndex(set.allowPrivate),
		deny:         newIndex(set.deny),
	}, nil
}

// VM returns the size of VM that the sandbox asked for.
func (p *Policy) VM() VMRequest { return p.vm }
