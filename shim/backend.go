package shim

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/host/cgroup"
	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/network"
	"github.com/agentbox/agentbox/internal/sandbox/oci"
	"github.com/agentbox/agentbox/internal/sandbox/wiring"
	"github.com/agentbox/agentbox/internal/workspace/share"
	"github.com/agentbox/agentbox/policy"
)

// backend makes the sandbox and its containers. The caller holds service.lifecycle.
type backend interface {
	// add adds a container, and for the first one starts the sandbox. It does not wait for the guest. It leaves
	// in c whatever else it has made, also if it fails.
	add(ctx context.Context, c *container, r *task.CreateTaskRequest, onOOM func()) (*sandbox.Container, error)
	// close ends the sandbox, if there is one.
	close()
}

// vmBackend is the backend of a real host.
type vmBackend struct {
	// ctx carries the shim's logger.
	ctx                          context.Context
	namespace, containerdAddress string

	// box is nil until the first container is added, and annotations are that one's.
	box         *wiring.Box
	annotations map[string]string
}

func (b *vmBackend) add(ctx context.Context, c *container, r *task.CreateTaskRequest, onOOM func()) (*sandbox.Container, error) {
	plan, err := oci.NewPlan(c.spec)
	if err != nil {
		return nil, err
	}
	plan.Guest.Process.Terminal = r.Terminal
	for i, bind := range plan.Binds {
		plan.Binds[i].Source = inBundle(r.Bundle, bind.Source)
	}
	first := b.box == nil
	if first {
		err = b.open(ctx, r, c.spec, plan)
	} else {
		err = b.admit(c.spec)
	}
	if err != nil {
		return nil, err
	}

	notes := c.spec.Annotations
	member := wiring.Member{ID: r.ID, Name: notes[criContainerName], PodIDs: []string{notes[criSandboxID], notes[criSandboxUID]}, Plan: plan}
	if member.Rootfs, err = c.record.mountRoot(r.Rootfs, c.spec.Root); err != nil {
		return nil, err
	}
	planned, err := b.box.Plan(ctx, member)
	if err != nil {
		return nil, err
	}
	config := b.box.Config()
	c.files = planned
	c.record.Cgroup, c.record.Owner, c.record.Socket = config.Cgroup, first, config.Files().Socket
	if err := c.record.save(); err != nil {
		return nil, err
	}
	if first {
		if err := fillPool(b.containerdAddress, config.Host); err != nil {
			log.G(ctx).WithError(err).Warn("could not fill the pool")
		}
		if err := b.box.Start(b.ctx); err != nil {
			return nil, err
		}
	}
	return b.box.Add(planned, onOOM)
}

func (b *vmBackend) open(ctx context.Context, r *task.CreateTaskRequest, spec *specs.Spec, plan *oci.Plan) error {
	config, err := b.configure(ctx, r, spec, plan)
	if err != nil {
		return err
	}
	b.annotations = spec.Annotations
	b.box, err = wiring.Open(ctx, config)
	return err
}

func (b *vmBackend) close() {
	if b.box != nil {
		b.box.Close()
		b.box = nil
	}
}

// configure describes the sandbox for which spec is the first container.
func (b *vmBackend) configure(ctx context.Context, r *task.CreateTaskRequest, spec *specs.Spec, plan *oci.Plan) (c wiring.Config, err error) {
	if pod := spec.Annotations[criSandboxID]; pod != "" && pod != r.ID {
		// It would get a VM of its own, without the pod's policy.
		return c, fmt.Errorf("the pod's sandbox %s is not running", pod)
	}
	c = wiring.Config{Began: time.Now(), Plan: plan, Limits: &plan.Resources, Pod: spec.Annotations[criContainerType] == "sandbox"}
	if c.Host, err = loadHost(r.Options); err != nil {
		return c, err
	}
	c.EnginePlaces = []share.Place{
		{Path: b.containerdAddress, What: "containerd's socket"},
		// Bundles, by namespace and id. Each names hooks that the host will run.
		{Path: filepath.Join(r.Bundle, "../.."), What: "containerd's record of its tasks", Beneath: true},
	}
	var runtime engine.Runtime
	if c.Container, runtime, err = engine.Identify(ctx, b.containerdAddress, b.namespace, r.ID); err != nil {
		return c, err
	}
	described := policy.Sandbox{Annotations: spec.Annotations, Profile: string(runtime), Pod: c.Pod, Namespace: spec.Annotations[criSandboxNamespace]}
	if described.HostNetwork, err = network.OnHostNetwork(plan); err != nil {
		return c, err
	}
	if c.Policy, err = policy.New(c.Host.Config, described); err != nil {
		return c, err
	}
	if err := checkMetadata(ctx, c.Container, spec); err != nil {
		return c, err
	}
	if c.Pod {
		if c.Limits, err = podLimits(spec.Annotations); err != nil {
			return c, err
		}
	}
	c.PodNamespace, c.Name = described.Namespace, cmp.Or(spec.Annotations[criSandboxName], spec.Annotations[nerdctlName])
	c.Managed = spec.Annotations[engine.ManagedKey] != ""
	c.PodUID = spec.Annotations[criSandboxUID]
	c.Cgroup, err = cgroup.Find(cmp.Or(spec.Linux.CgroupsPath, cgroup.DefaultName(b.namespace, r.ID)))
	if err != nil {
		return c, err
	}
	if c.Pod && strings.Contains(c.Cgroup.Name, "kubepods") {
		allowForUnlimited(c.Limits, c.Cgroup, c.Host.Config.VM)
	}
	return c, nil
}

// admit checks that a further container asks for no policy but the sandbox's.
func (b *vmBackend) admit(spec *specs.Spec) error {
	for key, value := range spec.Annotations {
		if own, ok := b.annotations[key]; isPolicyKey(key) && (!ok || own != value) {
			return fmt.Errorf("the annotation %s differs from the pod's, and a pod has one policy; set it on the pod", key)
		}
	}
	return policy.CheckAnnotations(spec.Annotations, b.annotations)
}

func isPolicyKey(key string) bool { return strings.HasPrefix(strings.ToLower(key), "io.agentbox.") }
