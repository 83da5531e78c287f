package verify

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/policy"
)

// registryPreset matches the presets that can only download packages.
var registryPreset = regexp.MustCompile(`@[a-z]+-install\b`)

// annotations returns the fresh sandbox's policy. It has the subject's size. Its setup reaches what the project's file
// allows and the registries that the subject had, and so not the agent's API.
func (j Job) annotations() (map[string]string, error) {
	const prefix = policy.AnnotationPrefix
	old, own := j.Subject.Spec.Annotations, j.Project.Annotations
	all := map[string]string{prefix + "profile": policy.NoProfile}
	take := func(from map[string]string, keys ...string) {
		for _, key := range keys {
			if value, ok := from[prefix+key]; ok {
				all[prefix+key] = value
			}
		}
	}
	take(old, "vm.cpus", "vm.memory", "vm.disk")
	if j.Project.Setup != "" {
		take(own, "egress.allow-private", "egress.deny", "setup.timeout")
		rules := slices.Concat([]string{own[prefix+"egress.allow"], own[prefix+"setup.allow"]}, j.Allow, registryPreset.FindAllString(old[prefix+"egress.allow"], -1))
		all[prefix+"setup.allow"] = strings.Join(rules, "\n")
	} else if len(j.Allow) > 0 {
		return nil, errors.New("--allow is for the project's setup, and agentbox.toml has none; the command itself gets no network")
	}
	p, err := policy.New(j.Config, policy.Sandbox{Annotations: all, HostNetwork: true})
	if err == nil && len(p.Secrets()) > 0 {
		err = fmt.Errorf("this host's own profile %q has a secret; rename that profile", policy.NoProfile)
	}
	return all, err
}

// cutNetwork seals a sandbox, and revokes the rules for private addresses, which a seal leaves. It believes the result
// only once the shim has shown it.
func cutNetwork(socket control.Socket) error {
	if err := socket.Seal(); err != nil {
		return err
	}
	status, err := socket.Status()
	for _, entry := range status.Policy.AllowPrivate {
		if err := socket.Apply(policy.Change{Action: policy.ActionRevoke, Rules: entry.Rule}); err != nil && !strings.Contains(err.Error(), policy.ErrNotAllowed.Error()) {
			return err
		}
	}
	if err == nil {
		status, err = socket.Status()
	}
	if p := status.Policy; err == nil && (len(p.Allow)+len(p.AllowPrivate)+len(p.SetupAllow) > 0 || p.Mode != "enforce") {
		err = fmt.Errorf("the sandbox still has a network after its seal, from `agentbox allow` or from this host's own profile %q", policy.NoProfile)
	}
	return err
}
