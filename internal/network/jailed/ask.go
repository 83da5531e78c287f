package jailed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/agentbox/agentbox/policy"
)

// asked is a policy.Question. It has only what the guest wants: the shim works out for itself whether that
// may be asked about, how to show it, and which rule would allow it.
type asked struct {
	Name         string
	Addr         netip.Addr
	Port         uint16
	Method, Path []byte
}

func (c *child) ask(ctx context.Context, q policy.Question) (once bool, err error) {
	r := q.Request
	_, err = c.shim.call(ctx, opAsk, asked{r.Name.String(), r.Addr, r.Port, []byte(r.Method), []byte(r.Path)}, nil, &once)
	return once, err
}

func decodeQuestion(body []byte) (policy.Question, error) {
	var a asked
	if json.Unmarshal(body, &a) != nil {
		return policy.Question{}, errors.New("a question is malformed")
	}
	name, err := policy.ParseName(a.Name)
	if a.Name != "" && err != nil || a.Addr.Zone() != "" {
		return policy.Question{}, errors.New("a question has an invalid host")
	}
	return policy.Question{Request: policy.Request{Name: name, Addr: a.Addr, Port: a.Port, Method: string(a.Method), Path: string(a.Path)}}, nil
}

// questions are the calls of opAsk in progress.
type questions struct {
	mu       sync.Mutex
	withdraw map[uint64]context.CancelFunc
	// allowedOnce has the names that a person has let through, and so may be looked up.
	allowedOnce map[policy.Name]bool
}

// ask takes a call of opAsk. It notes the call before it returns, since the next message may withdraw it.
func (g *Gateway) ask(m message) error {
	q, err := decodeQuestion(m.Body)
	if err != nil {
		return err
	}
	all := &g.services.questions
	all.mu.Lock()
	defer all.mu.Unlock()
	switch {
	case g.cfg.Ask == nil || all.withdraw[m.ID] != nil:
		return errors.New("it asked a question out of turn")
	case len(all.withdraw) == maxCalls:
		return fmt.Errorf("it asked over %d questions at once", maxCalls)
	}
	ctx, cancel := context.WithCancel(g.services.ctx)
	all.withdraw[m.ID] = cancel
	g.services.calls.Go(func() {
		defer cancel()
		once, err := g.cfg.Ask(ctx, q)
		all.mu.Lock()
		if once {
			all.allowedOnce[q.Request.Name] = true
		}
		all.mu.Unlock()
		g.channel.reply(m, once, nil, err)
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.withdraw, m.ID)
	})
	return nil
}

func (all *questions) cancel(id uint64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if cancel := all.withdraw[id]; cancel != nil {
		cancel()
	}
}

// lookupOf returns the request to look name up, with any answer that a person gave about it.
func (all *questions) lookupOf(name policy.Name) policy.Request {
	all.mu.Lock()
	defer all.mu.Unlock()
	r := policy.Request{Protocol: policy.DNS, Name: name}
	if all.allowedOnce[name] {
		r.AllowedOnce = &policy.Request{Name: name}
	}
	return r
}
