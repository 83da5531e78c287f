package jailed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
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
	Operations   []askedOperation
}

type askedOperation struct {
	Kind     policy.OperationKind
	Name     []byte
	Old, New string
}

func (c *child) ask(ctx context.Context, q policy.Question) (once bool, err error) {
	r := q.Request
	a := asked{Name: r.Name.String(), Addr: r.Addr, Port: r.Port, Method: []byte(r.Method), Path: []byte(r.Path)}
	for _, op := range q.Operations {
		a.Operations = append(a.Operations, askedOperation{op.Kind, []byte(op.Name), op.Old, op.New})
	}
	_, err = c.shim.call(ctx, opAsk, a, nil, &once)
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
	q := policy.Question{Request: policy.Request{Name: name, Addr: a.Addr, Port: a.Port, Method: string(a.Method), Path: string(a.Path)}}
	for _, op := range a.Operations {
		if op.Kind == "" || !slices.Contains(operations, op.Kind) || len(op.Name) > maxText || strings.Trim(op.Old+op.New, "0123456789abcdefABCDEF") != "" {
			return policy.Question{}, errors.New("a question has an invalid operation")
		}
		q.Operations = append(q.Operations, policy.Operation{Kind: op.Kind, Name: string(op.Name), Old: clip(op.Old), New: clip(op.New)})
	}
	return q, nil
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
		if once && q.Request.Method == "" {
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
