// Package run gives a project its sandbox. A [Plan] says what the sandbox is to be, and [Plan.Open] creates or
// continues it. Policy stays in the shim: a plan only asks for it, by annotations.
package run

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/policy"
)

// The labels of a project's sandbox.
const (
	// ProjectLabel is the project's root.
	ProjectLabel = "agentbox.run.project"
	// CommitLabel is the commit that was checked out when the sandbox was created.
	CommitLabel = "agentbox.run.commit"
	// temporaryLabel marks a sandbox that is removed when it stops.
	temporaryLabel = "agentbox.run.temporary"
	// setupLabel is a digest of the setup command that has succeeded, and askedLabel one of what the user asked for.
	setupLabel = "agentbox.run.setup-done"
	askedLabel = "agentbox.run.asked"
)

// account is the name of the project's owner in an image that has no account with that uid.
const account = "agent"

// Plan is what a run needs of its sandbox. Fill it in, and call Open once.
type Plan struct {
	Caller  caller.Caller
	Config  *policy.Config
	Project Project
	// Spec takes variables, mounts and labels. Without a Name, it is the project's own sandbox. Open sets Image.
	Spec manager.Spec
	// Temporary asks for a new sandbox, which is removed when it stops.
	Temporary bool
	// Image is the one that was asked for. Without it, a sandbox keeps the one that it has, and a new one gets DefaultImage.
	Image, DefaultImage string
	// Setup is a shell command. It runs once, and then the sandbox is sealed.
	Setup string
	Ports []Port
	// Command is what the caller means to run. Open leaves that to the caller.
	Command manager.Command
	// Quiet are the rules in egress.deny whose denials are not worth telling the user about.
	Quiet []string

	// EnsureImage makes sure that containerd has an image, and returns its full name.
	EnsureImage func(ctx context.Context, m *manager.Manager, ref string) (string, error)
	// BeforeStart are called once the image is known, and AfterStart once the sandbox runs, before Setup. Both are
	// called for every run, also one that joins a running sandbox.
	BeforeStart []func(context.Context, *manager.Manager, *manager.Spec) error
	AfterStart  []func(context.Context, *manager.Sandbox, *manager.Command) error

	offers []map[string]string
	// required are the annotations before any offer was taken.
	required map[string]string
	policy   *policy.Policy
}

// NewPlan returns the plan for the project that dir is in. configPath is where cfg is from, or "" for the default place.
func NewPlan(ctx context.Context, who caller.Caller, cfg *policy.Config, configPath, dir string) (*Plan, error) {
	project, err := FindProject(ctx, who, dir)
	if err != nil {
		return nil, err
	}
	p := &Plan{Caller: who, Config: cfg, Project: project, Command: manager.Command{Dir: project.Dir}, EnsureImage: localImage}
	p.Spec = manager.Spec{
		User: fmt.Sprintf("%d:%d", project.UID, project.GID), Account: account, Dir: project.Root, Config: configPath,
		Mounts:      []manager.Mount{{Source: project.Root, Destination: project.Root}},
		Annotations: map[string]string{}, Labels: map[string]string{ProjectLabel: project.Root},
	}
	if project.Repository != "" {
		p.Spec.Mounts = append(p.Spec.Mounts, manager.Mount{Source: project.Repository, Destination: project.Repository})
	}
	p.AfterStart = append(p.AfterStart, p.writeGitIdentity)
	return p, nil
}

// Annotate sets an annotation, whose key may lack the prefix. Lists add up, and of single values the last one counts.
func (p *Plan) Annotate(key, value string) { annotate(p.Spec.Annotations, key, value) }

func annotate(annotations map[string]string, key, value string) {
	if key = strings.TrimSpace(key); !strings.Contains(strings.ToLower(key), "agentbox") {
		key = policy.AnnotationPrefix + key
	}
	earlier, has := annotations[key]
	switch {
	case !has || policy.IsSingleValued(key):
		annotations[key] = value
	case !slices.Contains(strings.Split(earlier, "\n"), value):
		annotations[key] = earlier + "\n" + value
	}
}

// Offer is Annotate for what nobody has asked for. It is left out if the host refuses it, or if a single value is set
// already. Several pairs of key and value are taken or left out together.
func (p *Plan) Offer(key, value string, more ...string) {
	p.offers = append(p.offers, pairs(append([]string{key, value}, more...)...))
}

func pairs(keysAndValues ...string) map[string]string {
	annotations := map[string]string{}
	for pair := range slices.Chunk(keysAndValues, 2) {
		annotate(annotations, pair[0], pair[1])
	}
	return annotations
}

// MarkAsked records that the annotations so far are the user's own choice, and not an agent's needs. A run can join
// a running sandbox only if they are the same.
func (p *Plan) MarkAsked() {
	entries := map[string][]string{}
	for key, value := range p.Spec.Annotations {
		entries[key] = slices.Sorted(strings.SplitSeq(value, "\n"))
	}
	p.Spec.Labels[askedLabel] = digest(entries)
}

func digest(v any) string {
	data, _ := json.Marshal(v) // It is made of strings.
	return fmt.Sprintf("%x", sha256.Sum256(data))
}

// Policy returns what the annotations so far amount to, without the offers, or what is wrong with them.
func (p *Plan) Policy() (*policy.Policy, error) { return p.judge(p.Spec.Annotations) }

func (p *Plan) judge(annotations map[string]string) (*policy.Policy, error) {
	return policy.New(p.Config, policy.Sandbox{Annotations: annotations, HostNetwork: true})
}
