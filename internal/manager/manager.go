// Package manager creates and drives sandboxes, as a client of containerd. It knows nothing of projects or agents,
// and decides no policy: that is the shim's, by the annotations in a [Spec]. All that lasts is in containerd, so any
// number of processes can use the same sandboxes, and any of them can be killed.
//
// A sandbox's first process only waits. Work is done by [Sandbox.Exec].
package manager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/control"
)

// Errors that callers can tell apart with errors.Is.
var (
	ErrNotFound   = errors.New("no such sandbox")
	ErrExists     = errors.New("the name is taken")
	ErrRunning    = errors.New("the sandbox is running")
	ErrNotRunning = control.ErrNotRunning
)

// Options say which containerd to use.
type Options struct {
	// Address is its socket. The default is $CONTAINERD_ADDRESS, or else the usual one.
	Address string
	// Namespace defaults to $CONTAINERD_NAMESPACE, or else to the one that ctr and nerdctl use.
	Namespace string
}

// Manager is a connection to containerd. It is safe for concurrent use.
type Manager struct {
	client  *containerd.Client
	options Options
}

// Connect connects to containerd.
func Connect(o Options) (*Manager, error) {
	o.Address = strings.TrimPrefix(cmp.Or(o.Address, os.Getenv("CONTAINERD_ADDRESS"), defaults.DefaultAddress), "unix://")
	o.Namespace = cmp.Or(o.Namespace, os.Getenv(namespaces.NamespaceEnvVar), namespaces.Default)
	// The client would retry for ten seconds, and then not say why.
	conn, err := net.Dial("unix", o.Address)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("cannot reach containerd: %w; run this as root", err)
	} else if err != nil {
		return nil, fmt.Errorf("cannot reach containerd: %w; install it and run `systemctl start containerd`, or set CONTAINERD_ADDRESS to its socket", err)
	}
	conn.Close()
	client, err := containerd.New(o.Address, containerd.WithDefaultNamespace(o.Namespace))
	if err != nil {
		return nil, fmt.Errorf("connect to containerd at %s: %w", o.Address, err)
	}
	return &Manager{client: client, options: o}, nil
}

// Close ends the connection, and no sandbox.
func (m *Manager) Close() error { return m.client.Close() }

// Options returns those in use, with the defaults filled in.
func (m *Manager) Options() Options { return m.options }

// Client is for what the manager does not cover, such as images. Call it with a [Manager.Context].
func (m *Manager) Client() *containerd.Client { return m.client }

// Context returns ctx with the manager's namespace. The manager's own methods do not need it.
func (m *Manager) Context(ctx context.Context) context.Context {
	return namespaces.WithNamespace(ctx, m.options.Namespace)
}

// Find returns the sandbox with a name, or ErrNotFound. Containers that other clients have made are not sandboxes here.
func (m *Manager) Find(ctx context.Context, name string) (*Sandbox, error) {
	record, err := m.client.ContainerService().Get(m.Context(ctx), name)
	if errdefs.IsNotFound(err) || err == nil && record.Labels[managedLabel] == "" {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	} else if err != nil {
		return nil, fmt.Errorf("ask containerd about %s: %w", name, err)
	}
	return m.load(record)
}

// List returns the sandboxes that have all of the labels, newest first. An empty value stands for any.
func (m *Manager) List(ctx context.Context, labels map[string]string) ([]*Sandbox, error) {
	records, err := m.client.ContainerService().List(m.Context(ctx), fmt.Sprintf("labels.%q", managedLabel))
	if err != nil {
		return nil, fmt.Errorf("list containerd's containers: %w", err)
	}
	var all []*Sandbox
	for _, record := range records {
		if !hasLabels(record.Labels, labels) {
			continue
		}
		s, err := m.load(record)
		if err != nil {
			return nil, err
		}
		all = append(all, s)
	}
	slices.SortFunc(all, func(a, b *Sandbox) int { return b.Created.Compare(a.Created) })
	return all, nil
}

func hasLabels(have, want map[string]string) bool {
	for key, value := range want {
		if have[key] == "" || value != "" && have[key] != value {
			return false
		}
	}
	return true
}

// runDir has the manager's locks, and a directory for each sandbox that is running.
func (m *Manager) runDir() string { return filepath.Join(paths.Run, "manager", m.options.Namespace) }
