package wiring

import (
	"context"

	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/policy"
)

// openQuestions makes the queue of what waits for a person. Changes of policy reach the network through it.
func (b *Box) openQuestions() {
	b.hook = ask.NewHook(b.config.Host.Config.Ask.Notify, ask.Sandbox{ID: b.config.Container.ID, Name: b.name()}, b.audit.Add)
	b.questions = ask.NewQueue(ask.Config{
		Policy: b.policy.Current(), Enforce: func(p *policy.Policy) { b.network.SetPolicy(p) }, Log: b.audit.Add, Notify: b.hook.Notify,
	})
}

func (c controlled) Pending() []ask.Pending { return c.questions.List() }

func (c controlled) Answer(id string, answer ask.Answer) error {
	return c.questions.Answer(id, answer, c.policy.Apply)
}

func (c controlled) Attach(ctx context.Context, report func([]ask.Pending)) {
	c.questions.Attach(ctx, report)
}
