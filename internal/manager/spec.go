package manager

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/agent/api"
)

const (
	// nameAnnotation is where the shim looks for a container's name.
	nameAnnotation = "nerdctl/name"
	defaultPath    = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	maxOpenFiles   = 1 << 20
)

// Spec describes a sandbox. Its connections are made from the host's network, where only a port that is published opens.
type Spec struct {
	// Name is also the container's id and its host name.
	Name string `json:"name"`
	// Image is the full name of one that containerd has.
	Image string `json:"image"`
	// User is a name or a uid, with an optional ":group". The default is the image's.
	User string `json:"user,omitempty"`
	// Account, if set, gives User a home directory and the right to use sudo. User must then be "uid:gid". If the
	// image has no account with that uid, one with this name is added.
	Account string `json:"account,omitempty"`
	// Dir is where commands start. The default is the image's.
	Dir string `json:"dir,omitempty"`
	// Env has KEY=VALUE entries, which override the image's.
	Env    []string `json:"env,omitempty"`
	Mounts []Mount  `json:"mounts,omitempty"`
	// Annotations are the policy, with keys in full: "io.agentbox.egress.allow".
	Annotations map[string]string `json:"annotations,omitempty"`
	// Config is the absolute path of the host's configuration, if that is not the default one.
	Config string `json:"config,omitempty"`
	// Notes are the caller's own, for what is too large for a label.
	Notes []byte `json:"notes,omitempty"`
	// Labels are the caller's own notes, of up to 4 KiB each. Keys such as "agentbox.ttl", which look like a
	// misplaced annotation, are refused at Start.
	Labels map[string]string `json:"-"`
}

// Mount is a file or directory of the host's.
type Mount struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
	ReadOnly    bool   `json:"read_only,omitempty"`
}

var validName = regexp.MustCompile(`^[A-Za-z0-9]+([._-][A-Za-z0-9]+)*$`)

// maxName is the longest that a host name can be.
const maxName = 63

// CheckName says what is wrong with a name for a sandbox.
func CheckName(name string) error {
	if len(name) > maxName || !validName.MatchString(name) {
		return fmt.Errorf("%.100q cannot name a sandbox; use up to %d letters and digits, with single dots, hyphens or underscores between them", name, maxName)
	}
	return nil
}

// runtimeSpec returns the OCI configuration. It has no seccomp filter, which would protect only the guest's kernel.
func (r *record) runtimeSpec(ctx context.Context) (*specs.Spec, error) {
	s := r.Spec
	mounts := []specs.Mount{bind(Mount{"/etc/hosts", "/etc/hosts", true}), bind(Mount{"/etc/resolv.conf", "/etc/resolv.conf", true})}
	for _, m := range s.Mounts {
		mounts = append(mounts, bind(m))
	}
	spec, err := oci.GenerateSpec(ctx, nil, &containers.Container{ID: s.Name},
		oci.WithHostNamespace(specs.NetworkNamespace), oci.WithHostname(s.Name), oci.WithMounts(mounts), oci.WithNewPrivileges)
	if err != nil {
		return nil, err
	}
	spec.Linux.CgroupsPath = "" // The shim has a place for it.
	spec.Annotations = map[string]string{}
	maps.Copy(spec.Annotations, s.Annotations)
	spec.Annotations[nameAnnotation], spec.Annotations[managedLabel] = s.Name, "true"
	p := spec.Process
	p.Args, p.Cwd = []string{api.SealPath, api.IdleFlag}, cmp.Or(s.Dir, r.Image.Dir, "/")
	p.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: maxOpenFiles, Hard: maxOpenFiles}}
	p.User, p.Env = r.User.runtimeUser(), r.environment(r.User)
	return spec, nil
}

func bind(m Mount) specs.Mount {
	mode := "rw"
	if m.ReadOnly {
		mode = "ro"
	}
	return specs.Mount{Type: "bind", Source: m.Source, Destination: m.Destination, Options: []string{"rbind", mode}}
}

// environment returns a process's variables. An image's HOME and USER are meant for the image's own user.
func (r *record) environment(u User, more ...string) []string {
	account := []string{"HOME=" + u.Home}
	if u.Name != "" {
		account = append(account, "USER="+u.Name, "LOGNAME="+u.Name)
	}
	if r.Spec.User == "" && u.UID == r.User.UID {
		return mergeEnv([]string{defaultPath}, account, r.Image.Env, r.Spec.Env, more)
	}
	return mergeEnv([]string{defaultPath}, r.Image.Env, account, r.Spec.Env, more)
}

// mergeEnv keeps the last value of each variable.
func mergeEnv(lists ...[]string) (merged []string) {
	index := map[string]int{}
	for _, entry := range slices.Concat(lists...) {
		key, _, _ := strings.Cut(entry, "=")
		if i, ok := index[key]; ok {
			merged[i] = entry
		} else {
			index[key], merged = len(merged), append(merged, entry)
		}
	}
	return merged
}
