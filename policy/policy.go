// Package policy turns a sandbox's annotations and the host's configuration
// into verdicts.
//
// It is pure: it does no I/O and reads no clock. Input is parsed once, by
// [ParseConfig] and [New]. The gateway then asks [Policy.Decide] about each
// lookup, connection and request, and [Policy.Handle] how to carry a connection.
// [Policy.Check] asks the same questions in turn, for "agentbox policy check".
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

const defaultSetupTimeout = 15 * time.Minute

// Sandbox is what the container engine says of a sandbox.
type Sandbox struct {
	// Annotations are those of the OCI spec. Keys outside "io.agentbox." are
	// ignored, but for those that [CheckAnnotations] refuses.
	Annotations map[string]string
	// Profile, if set, comes before those that the annotations name. It is the
	// one that the runtime's name carries.
	Profile string
	// HostNetwork says that the sandbox is in the host's network namespace.
	HostNetwork bool
	// Pod says that the sandbox is a Kubernetes pod, in Namespace.
	Pod       bool
	Namespace string
}

// Policy is what one sandbox may do. It is immutable, and so safe for
// concurrent use: [Policy.Sealed] and [Policy.Apply] return new ones.
type Policy struct {
	cfg           *Config
	hostNetwork   bool
	set           settings // from profiles, annotations and live changes
	requested     requested
	interceptsTLS bool
	attached      bool      // someone is there to answer
	skipped       []string  // warnings about secrets that a profile could not give
	exclusive     []*Secret // those that it started with, under secrets.exclusive

	// The indexes of set, made by compile.
	public, private, deny ruleSet
	hostOnly              ruleSet // rules that name loopback, link-local or metadata addresses
	push, tools           grantsByHost
	bodies                map[Body]ruleSet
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
func New(cfg *Config, s Sandbox) (*Policy, error) {
	own, err := parseAnnotations(cfg, s.Annotations)
	if err != nil {
		return nil, err
	}
	ofRuntime, err := source{cfg: cfg}.profileNames(s.Profile)
	if err != nil {
		return nil, fmt.Errorf("the runtime's name: %w", err)
	}
	p := &Policy{cfg: cfg, hostNetwork: s.HostNetwork}
	if err := p.addProfiles(slices.Compact(slices.Concat(ofRuntime, own.profiles)), s); err != nil {
		return nil, err
	}
	p.set.add(own)
	p.preferSubscription(own)
	p.noteMissingSecrets(s)
	p.noteIdleAskSettings(own)
	if err := p.setForkMode(own); err != nil {
		return nil, err
	}
	p.set.deny = slices.Concat(p.set.deny, cfg.limits.deny)
	if err := p.check(s); err != nil {
		return nil, err
	}
	p.interceptsTLS = len(p.Secrets()) > 0 || p.readsRequests()
	if err := errors.Join(p.setExclusive(own), p.compile().checkBypasses(false)); err != nil {
		return nil, err
	}
	return p, nil
}

// readsRequests reports whether the policy has a rule that applies to HTTP requests.
func (p *Policy) readsRequests() bool {
	return p.set.push != nil || p.set.tools != nil || slices.ContainsFunc(slices.Concat(p.set.allowed(), p.set.deny), (*rule).isHTTP)
}

// compile indexes the rules of a policy that is not yet shared.
func (p *Policy) compile() *Policy {
	var public, private, hostOnly []*rule
	for _, r := range slices.Concat(p.set.allow, p.set.setupAllow) {
		public = append(public, r)
		if r.mirror {
			private = append(private, r)
		}
	}
	for _, r := range p.set.allowPrivate {
		if r.isHostOnly() {
			hostOnly = append(hostOnly, r)
		} else {
			private = append(private, r)
		}
	}
	p.public, p.private, p.hostOnly, p.deny = newRuleSet(public), newRuleSet(private), newRuleSet(hostOnly), newRuleSet(p.set.deny)
	p.push, p.tools = indexGrants(p.set.push), indexGrants(p.set.tools)
	p.bodies = indexBodies(slices.Concat(p.set.allowed(), p.set.deny, p.cfg.limits.egress.rules(), p.cfg.limits.egressPrivate.rules()))
	return p
}

// VM returns the size of VM that the sandbox asked for.
func (p *Policy) VM() VMRequest { return p.set.vm }

// InterceptsTLS reports whether the sandbox started with a secret or an HTTP rule,
// and so must trust a CA of its own. Sealing and live changes do not alter it.
func (p *Policy) InterceptsTLS() bool { return p.interceptsTLS }

// OpensTLS is the former name of [Policy.InterceptsTLS].
//
// Deprecated: Use [Policy.InterceptsTLS].
func (p *Policy) OpensTLS() bool { return p.InterceptsTLS() }

// PinsPublicNames reports whether names allowed for public addresses must be
// resolved as the host resolves them. They must where the host limits egress,
// since whoever starts a container also picks its hosts file and nameservers.
func (p *Policy) PinsPublicNames() bool { return p.cfg.limits.egress != nil }

// InSetup reports whether the policy has rules or secrets that sealing would end.
func (p *Policy) InSetup() bool { return len(p.set.setupAllow)+len(p.set.setupSecrets) > 0 }

// SetupTimeout returns how long the setup phase may last.
func (p *Policy) SetupTimeout() time.Duration {
	return cmp.Or(p.set.setupTimeout, defaultSetupTimeout)
}

// Sealed returns the policy without setup.allow and setup.secrets.
func (p *Policy) Sealed() *Policy {
	sealed := *p
	sealed.set.setupAllow, sealed.set.setupSecrets = nil, nil
	return sealed.compile()
}

// LoopbackPorts returns the ports of the "localhost" rules: those on which the
// guest's loopback leads to that of the container's network namespace.
func (p *Policy) LoopbackPorts() []uint16 {
	var ports []uint16
	for _, r := range p.set.allowPrivate {
		if r.host.name == localhost {
			for _, single := range r.ports {
				ports = append(ports, single.first)
			}
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}
