package wiring

import (
	"context"
	"path/filepath"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/host/cgroup"
	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/internal/sandbox/mounts"
	"github.com/agentbox/agentbox/internal/sandbox/oci"
	"github.com/agentbox/agentbox/internal/workspace/share"
	"github.com/agentbox/agentbox/policy"
)

// Config describes a sandbox.
type Config struct {
	Host launch.Host
	// EnginePlaces are the engine's own, which no bind mount may expose. A root file system may be in one.
	EnginePlaces []share.Place
	Policy       *policy.Policy
	// Container is the first one, and Name what its engine calls it or its pod, if that is known.
	Container engine.Container
	Name      string
	// Plan is the first container's. Its network namespace becomes the sandbox's.
	Plan *oci.Plan
	// Limits size the VM, where the policy does not.
	Limits *specs.LinuxResources
	// Pod means that the engine keeps a cgroup above Cgroup which limits the CPU of all containers together.
	Pod bool
	// PodNamespace and PodUID are the pod's in Kubernetes.
	PodNamespace, PodUID string
	Cgroup               *cgroup.Group
	// Managed says that internal/manager made the container, on the host's network. No engine then publishes its ports or
	// gives it a hosts file of its own.
	Managed bool
	// Began is when the engine asked for the first container.
	Began time.Time
}

// Files returns the paths of the sandbox's log, state and control socket.
func (c Config) Files() boxes.Files { return boxes.HostDirs.Files(c.Container.Key()) }

// Member is a container as its engine describes it.
type Member struct {
	// Name is the one that it has in its pod.
	ID, Name string
	// PodIDs are those that the engine has given to the pod.
	PodIDs []string
	Plan   *oci.Plan
	// Rootfs is where its root file system is mounted.
	Rootfs string
}

func (c Config) imageOf(ctx context.Context, m Member) (engine.Image, error) {
	return c.Container.ImageOf(ctx, m.ID, mounts.Sources(m.Plan))
}

func (c Config) mountsConfig(m Member) mounts.Config {
	return mounts.Config{
		Policy: c.Policy, Host: c.Host.Config, Sensitive: sensitivePlaces(c.Host), Engine: c.EnginePlaces,
		Owner: share.Owner{IDs: append([]string{m.ID}, m.PodIDs...), Pod: c.Pod},
	}
}

// sensitivePlaces lists what no container may mount: above all, whatever decides the next sandbox's policy, holds
// a secret or decides where one goes.
func sensitivePlaces(h launch.Host) []share.Place {
	const configuration, state, program = "agentbox's configuration", "agentbox's state", "agentbox's installation"
	places := []share.Place{
		{Path: filepath.Dir(policy.DefaultConfigPath), What: configuration, Beneath: true},
		{Path: paths.State, What: state, Beneath: true},
		{Path: paths.Run, What: state, Beneath: true},
		{Path: paths.Log, What: "agentbox's logs", Beneath: true},
		{Path: string(h.Tree), What: program, Beneath: true, ReadOnlyOK: true},
		{Path: h.Shim(), What: program, ReadOnlyOK: true},
		{Path: h.Program("agentbox"), What: program, ReadOnlyOK: true},
	}
	if h.ConfigPath != "" {
		places = append(places, share.Place{Path: h.ConfigPath, What: configuration},
			share.Place{Path: hostconfig.DropInDir(h.ConfigPath), What: configuration, Beneath: true})
	}
	for _, s := range h.Config.Secrets() {
		if s.File != "" {
			places = append(places, share.Place{Path: s.File, What: "the secret " + s.Name})
		} else if strings.HasPrefix(s.Command[0], "/") {
			places = append(places, share.Place{Path: s.Command[0], What: "the command of the secret " + s.Name, ReadOnlyOK: true})
		}
	}
	for _, path := range h.Config.Network.ExtraCA {
		places = append(places, share.Place{Path: path, What: "in network.extra_ca", ReadOnlyOK: true})
	}
	return places
}
