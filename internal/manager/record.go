package manager

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentbox/agentbox/internal/host/engine"
)

const (
	// managedLabel marks the containers that have a record, under the extension of the same name.
	managedLabel  = engine.ManagedKey
	recordVersion = 1
)

// record is what the manager keeps with a container, in containerd. It does not depend on the image still being there.
type record struct {
	Version int   `json:"v"`
	Spec    Spec  `json:"spec"`
	Image   Image `json:"image"`
	User    User  `json:"user"`
}

// Image is what a sandbox's image was when the sandbox was created.
type Image struct {
	Digest string   `json:"digest"`
	User   string   `json:"user,omitempty"`
	Dir    string   `json:"dir,omitempty"`
	Env    []string `json:"env,omitempty"`
}

// store puts the record, and all that follows from it, in c.
func (r *record) store(ctx context.Context, c *containers.Container) error {
	spec, err := r.runtimeSpec(ctx)
	if err != nil {
		return err
	}
	if c.Spec, err = typeurl.MarshalAny(spec); err != nil {
		return err
	}
	data, err := json.Marshal(r)
	c.Extensions = map[string]typeurl.Any{managedLabel: &anypb.Any{TypeUrl: managedLabel, Value: data}}
	c.Labels = map[string]string{managedLabel: "true"}
	maps.Copy(c.Labels, r.Spec.Labels)
	return err
}

func (m *Manager) load(c containers.Container) (*Sandbox, error) {
	s := &Sandbox{m: m, container: c, Created: c.CreatedAt}
	var data []byte
	if extension := c.Extensions[managedLabel]; extension != nil {
		data = extension.GetValue()
	}
	if err := json.Unmarshal(data, &s.record); err != nil {
		return nil, fmt.Errorf("the record of the sandbox %s is damaged: %w; remove it with `ctr containers rm %s`", c.ID, err, c.ID)
	}
	if s.Version != recordVersion {
		return nil, fmt.Errorf("the sandbox %s has a record of version %d, which a later agentbox made; upgrade agentbox", c.ID, s.Version)
	}
	s.Spec.Labels = maps.Clone(c.Labels)
	delete(s.Spec.Labels, managedLabel)
	return s, nil
}
