package run

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/escape"
)

// maxBaseName leaves room for a suffix.
const maxBaseName = 48

var notInNames = regexp.MustCompile(`[^A-Za-z0-9]+`)

// baseName returns a name for a sandbox that is close to the directory's.
func baseName(root string) string {
	name := filepath.Base(root)
	if len(name) > maxBaseName || manager.CheckName(name) != nil {
		name = strings.Trim(notInNames.ReplaceAllString(name, "-"), "-")
		name = strings.TrimRight(name[:min(len(name), maxBaseName)], "-")
	}
	if name == "" {
		return "project"
	}
	return name
}

// claim picks the sandbox's name and locks it. It returns the sandbox too, if that exists.
func (p *Plan) claim(ctx context.Context, m *manager.Manager) (s *manager.Sandbox, unlock func(), err error) {
	base := baseName(p.Project.Root)
	// The second name is for when another project has the first. It stays in use after that one has gone.
	names := []string{base, base + "-" + digest(p.Project.Root)[:6]}
	if p.Spec.Name != "" {
		names = []string{p.Spec.Name}
	} else if p.Temporary {
		names = []string{base + "-" + strings.ToLower(rand.Text()[:8])}
	} else if _, err := m.Find(ctx, names[1]); err == nil {
		names = names[1:]
	}
	for _, name := range names {
		if s, unlock, err = p.claimName(ctx, m, name); !errors.Is(err, manager.ErrExists) {
			p.Spec.Name = name
			break
		}
	}
	return s, unlock, err
}

func (p *Plan) claimName(ctx context.Context, m *manager.Manager, name string) (*manager.Sandbox, func(), error) {
	unlock, err := m.Lock(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	s, err := m.Find(ctx, name)
	switch {
	case errors.Is(err, manager.ErrNotFound):
		if _, absent := m.Client().ContainerService().Get(m.Context(ctx), name); absent != nil {
			return nil, unlock, nil
		}
		err = fmt.Errorf("%s: %w by a container that agentbox did not make; choose another with --name", name, manager.ErrExists)
	case err != nil:
	case s.Spec.Labels[ProjectLabel] != p.Project.Root:
		owner := "a sandbox of no project"
		if other := s.Spec.Labels[ProjectLabel]; other != "" {
			owner = "the sandbox of " + escape.Text(other)
		}
		err = fmt.Errorf("%s: %w by %s; choose another with --name, or run `agentbox rm %[1]s`", name, manager.ErrExists, owner)
	case p.Temporary:
		err = fmt.Errorf("%s: %w, and mcp or --rm would remove that sandbox with its home directory; choose another with --name", name, manager.ErrExists)
	default:
		return s, unlock, nil
	}
	unlock()
	return nil, nil, err
}

// sweep removes the temporary sandboxes that a reboot or a killed process has left. What it cannot, a later run will.
func sweep(ctx context.Context, m *manager.Manager) {
	all, _ := m.List(ctx, map[string]string{temporaryLabel: ""})
	for _, s := range all {
		// One that has no log has never started, and its maker may be about to start it.
		if _, err := os.Stat(s.Box().Log); err != nil && time.Since(s.Created) < time.Minute {
			continue
		}
		brief, cancel := context.WithTimeout(ctx, time.Millisecond) // Whoever has the lock is using it.
		unlock, err := m.Lock(brief, s.Spec.Name)
		cancel()
		if err != nil {
			continue
		}
		if now, err := m.Find(ctx, s.Spec.Name); err == nil && now.Created.Equal(s.Created) && !isHeld(s) {
			_ = s.Remove(ctx)
		}
		unlock()
	}
}
