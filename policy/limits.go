package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// limits is the [limits] table. A limit that is nil or zero is absent.
type limits struct {
	egress, egressPrivate    *ruleLimit
	deny                     []*rule
	modes, secrets, profiles nameLimit
	ingress                  portSet
	maxVM                    VMRequest
	workspace                nameLimit
	mountSources, sockets    []Glob
	maxHeld                  Size
	maxUndo                  *Size
	maxTTL                   time.Duration
	onlyProfiles             bool
	noCache                  bool
}

type ruleLimit struct {
	ruleSet
	byHost
	// ranges are the rules for addresses.
	ranges []*rule
}

// rules returns those of a limit, which may be absent.
func (l *ruleLimit) rules() []*rule {
	if l == nil {
		return nil
	}
	return slices.Concat(slices.Collect(maps.Values(l.byHost))...)
}

// nameLimit is a list of permitted names. Nil permits all, and empty none.
type nameLimit []string

func parseNameLimit(text string) (nameLimit, error) {
	return append(nameLimit{}, splitNames(text)...), nil
}

func modeLimit[T any](parse func(string) (T, error)) func(string) (nameLimit, error) {
	return func(text string) (nameLimit, error) {
		for _, mode := range splitList(text) {
			if _, err := parse(mode); err != nil {
				return nil, err
			}
		}
		return parseNameLimit(text)
	}
}

func (l nameLimit) allows(name string) bool { return l == nil || slices.Contains(l, name) }

func (c *Config) readLimits(v value) error {
	l, annotations, cache := &c.limits, true, true
	err := v.table(fields{
		"egress":         list(&l.egress, c.ruleLimit(publicList)),
		"egress_private": list(&l.egressPrivate, c.ruleLimit(privateList)),
		"deny": list(&l.deny, func(text string) ([]*rule, error) {
			return denyList.parse(source{c, "the host's limits.deny", true}, text)
		}),
		"egress_modes":  list(&l.modes, modeLimit(parseMode)),
		"workspace":     list(&l.workspace, modeLimit(parseWorkspaceMode)),
		"mount_sources": list(&l.mountSources, parsePaths(splitAbsolute, parseHostGlob)),
		"sockets":       list(&l.sockets, parsePaths(splitAbsolute, parseHostGlob)),
		"max_held":      scalar(&l.maxHeld, parseHeld),
		"max_undo":      scalar(&l.maxUndo, parseUndo),
		"secrets":       list(&l.secrets, parseNameLimit),
		"profiles":      list(&l.profiles, parseNameLimit),
		"ingress":       list(&l.ingress, parsePortSet),
		"max_cpus":      scalar(&l.maxVM.CPUs, parseCPUs),
		"max_memory":    scalar(&l.maxVM.Memory, parseMemory),
		"max_disk":      scalar(&l.maxVM.Disk, parseDisk),
		"max_ttl":       scalar(&l.maxTTL, parseDuration),
		"annotations":   scalar(&annotations, parseBool),
		"cache":         scalar(&cache, parseBool),
	})
	l.onlyProfiles, l.noCache = !annotations, !cache
	return err
}

func (c *Config) ruleLimit(kind listKind) func(string) (*ruleLimit, error) {
	return func(text string) (*ruleLimit, error) {
		// A preset that is yet to be detected permits nothing, which is safe.
		var entries []string
		for _, entry := range splitList(text) {
			if entry[0] != '@' || !c.isUndetected(entry) {
				entries = append(entries, entry)
			} else if n := len(entries); n > 0 && looksLikeMethods(entries[n-1]) {
				entries = entries[:n-1]
			}
		}
		rules, err := kind.parse(source{c, "limits", true}, strings.Join(entries, " "))
		return &ruleLimit{newRuleSet(rules), groupByHost(rules), without(rules, func(r *rule) bool { return r.host.kind != hostRange })}, err
	}
}

func (c *Config) isUndetected(preset string) bool {
	_, err := c.Preset(preset)
	return errors.Is(err, errUndefined)
}

// allowing reports whether r is within the limits, and by which rule if any.
func (l *limits) allowing(r Request, scope scope) (*rule, bool) {
	limit := l.egress
	if scope != scopePublic {
		limit = l.egressPrivate
	}
	if limit == nil {
		return nil, true
	}
	if isLocalhostAddr(r.Addr) {
		r.Name = localhost
	}
	found := allowing(r, limit.ruleSet)
	return found, found != nil
}

// admitsPrivate reports whether a rule of egress.allow-private is within the limits.
func (l *limits) admitsPrivate(r *rule) bool {
	withinPublic := l.egress == nil || l.egress.include(r)
	if l.egressPrivate != nil && l.egressPrivate.include(r) {
		return true
	}
	if r.host.kind == hostRange {
		return l.egressPrivate == nil && (withinPublic || scopeOfRange(r.host.prefix) != scopePublic)
	}
	// Where a name leads is checked when it is dialled. But merely looking it up
	// tells its owner something, so it must not be any public name.
	internal := r.host.name.isInternal() || r.host.kind == hostExact && !strings.Contains(r.host.name.s, ".")
	if !withinPublic && !internal {
		return false
	}
	return l.egressPrivate == nil || r.host.kind != hostAny && r.host.name != localhost && slices.ContainsFunc(l.egressPrivate.ranges, func(limit *rule) bool {
		moved := *r
		moved.host = limit.host
		return moved.within([]*rule{limit})
	})
}

// checkRules refuses allow rules that are beyond the limits.
func (p *Policy) checkRules(public, private []*rule) error {
	l := &p.cfg.limits
	for _, r := range public {
		if l.egress != nil && !l.egress.include(r) {
			return fmt.Errorf("the rule %q, %s, is beyond this host's limits.egress", r.text, r.reason)
		}
	}
	for _, r := range private {
		if !l.admitsPrivate(r) {
			return fmt.Errorf("the rule %q, %s, is beyond this host's limits; it would have to be in limits.egress_private", r.text, r.reason)
		}
		if p.hostNetwork && r.isHostOnly() && !r.trusted {
			return fmt.Errorf("the rule %q, %s, would reach the host's own loopback, which only a profile in its configuration can allow", r.text, r.reason)
		}
	}
	return nil
}

// check refuses settings that the host does not grant to sandbox s.
func (p *Policy) check(s Sandbox) error {
	l := &p.cfg.limits
	errs := []error{
		p.checkRules(slices.Concat(p.set.allow, p.set.setupAllow), p.set.allowPrivate),
		p.checkSecrets(s),
		p.CheckVM(p.set.vm),
		p.checkWorkspace(),
		p.checkTTL(),
	}
	if p.isOpenEnded() && !l.modes.allows(p.set.mode) {
		errs = append(errs, fmt.Errorf("egress.mode=%s is not in this host's limits.egress_modes", p.set.mode))
	}
	if l.ingress != nil && slices.ContainsFunc(p.set.ingress, func(r portRange) bool { return !l.ingress.covers(r) }) {
		errs = append(errs, fmt.Errorf("ingress=%s is beyond this host's limits.ingress of %s", p.set.ingress, l.ingress))
	}
	return errors.Join(errs...)
}

// CheckVM refuses a size of VM that is beyond the host's limits. [New] has
// checked what the annotations ask for; this is for sizes from elsewhere.
func (p *Policy) CheckVM(size VMRequest) error {
	most := p.cfg.limits.maxVM
	return errors.Join(
		checkMax("cpus", size.CPUs, most.CPUs),
		checkMax("memory", size.Memory, most.Memory),
		checkMax("disk", size.Disk, most.Disk),
	)
}

func checkMax[T int | Size](key string, size, most T) error {
	if most != 0 && size > most {
		return fmt.Errorf("vm.%s of %v is beyond this host's limits.max_%[1]s of %[3]v", key, size, most)
	}
	return nil
}

func atMost[T int | Size](size, most T) T {
	if most == 0 {
		return size
	}
	return min(size, most)
}
