package run

import (
	"context"
	"errors"

	"github.com/agentbox/agentbox/internal/manager"
)

// StartFresh starts a sandbox of no project from the image that another was made from, once fill has written its files.
// The caller removes it. If the caller is killed first, a later run does.
func StartFresh(ctx context.Context, m *manager.Manager, like *manager.Sandbox, spec manager.Spec, fill func(*manager.Sandbox) error) (h *Hold, err error) {
	defer func() { err = explain(err) }()
	sweep(ctx, m)
	unlock, err := m.Lock(ctx, spec.Name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	spec.Labels = map[string]string{temporaryLabel: "true"}
	s, err := like.CreateFresh(ctx, spec)
	if err != nil {
		return nil, err
	}
	if err = fill(s); err == nil {
		err = s.Start(ctx)
	}
	if err == nil {
		h, err = hold(m, s)
	}
	if err != nil {
		return nil, errors.Join(err, s.Purge(context.WithoutCancel(ctx)))
	}
	return h, nil
}
