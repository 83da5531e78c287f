package gateway

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/network/gateway/httprelay"
	"github.com/agentbox/agentbox/internal/network/gateway/netstack"
	"github.com/agentbox/agentbox/policy"
)

const (
	// handshakeDelay is how long a connection may wait with its handshake unanswered. It is a little more
	// than the default egress.ask-timeout, and less than the 127 seconds after which Linux gives up.
	handshakeDelay = 122 * time.Second
	// maxRounds bounds how often a request waits anew because the policy has changed.
	maxRounds = 4
	// hangUpInterval is how often a client that waits is checked on.
	hangUpInterval = 100 * time.Millisecond
)

var errGaveUp = errors.New("its client gave up before anyone answered")

// ask returns judge's ruling on r, once a person has answered whatever question that raises.
func (g *Gateway) ask(ctx context.Context, r policy.Request, judge func(policy.Request) ruling) ruling {
	result, _ := g.askAbout(ctx, r, func(r policy.Request) (ruling, []ruling) { return judge(r), nil })
	return result
}

// askAbout is ask, for a judge that also rules on each operation in the request's body.
func (g *Gateway) askAbout(ctx context.Context, r policy.Request, judge func(policy.Request) (whole ruling, each []ruling)) (ruling, []ruling) {
	whole, each := judge(r)
	answered := ""
	for round := 0; whole.Ask && round < maxRounds; round++ {
		var refused []policy.Operation
		for _, one := range each {
			if !one.Permits() && !slices.Contains(refused, one.request.Operation) {
				refused = append(refused, one.request.Operation)
			}
		}
		q := policy.QuestionAbout(whole.request, whole.Decision, refused...)
		if q.String() == answered || refused != nil && !g.Policy().DecideQuestion(q).Ask {
			break
		}
		once, err := g.await(ctx, q)
		if err != nil {
			for i, one := range each {
				each[i] = one.deniedSince(err)
			}
			return whole.deniedSince(err), each
		}
		if once {
			r, answered = q.AllowOnce(r), q.String()
		}
		whole, each = judge(r)
	}
	whole.Ask = false
	return whole, each
}

// await is [Config.Ask], but also ends when the client leaves or the container exits.
func (g *Gateway) await(ctx context.Context, q policy.Question) (once bool, err error) {
	if g.cfg.Ask == nil {
		return false, errors.New("there is nobody to ask")
	}
	ctx, cancel := g.untilDraining(ctx, 0)
	var watching sync.WaitGroup
	watching.Go(func() { watchClient(ctx, cancel) })
	defer watching.Wait()
	defer cancel()
	once, err = g.cfg.Ask(ctx, q)
	switch {
	case g.draining.Err() != nil || g.ctx.Err() != nil:
		return false, errors.New("the container exited before anyone answered")
	case ctx.Err() != nil:
		return false, errGaveUp
	}
	return once, err
}

func (r ruling) deniedSince(cause error) ruling {
	if r.Ask {
		r.Reason, r.Ask = r.Reason+", and "+cause.Error(), false
	}
	return r
}

// The context keys of the guest's connection, and of the HTTP request on it that may wait.
type (
	guestKey   struct{}
	requestKey struct{}
)

// mayWait returns the context in which r waits for a person.
func mayWait(r *http.Request) context.Context { return context.WithValue(r.Context(), requestKey{}, r) }

// watchClient calls cancel if the guest's client gives up before ctx ends, so that nobody is asked in vain and
// a request that was repeated is not sent twice. The stack has no event for that while data is unread.
func watchClient(ctx context.Context, cancel context.CancelFunc) {
	guest, accepted := ctx.Value(guestKey{}).(*netstack.Conn)
	r, _ := ctx.Value(requestKey{}).(*http.Request)
	for accepted && sleep(ctx, hangUpInterval) {
		switch finished, ended := guest.HungUp(); {
		case finished && !ended && r != nil && r.ProtoMajor == 1:
			httprelay.Probe(r) // Such a client may finish sending, and wait for the response.
		case finished:
			cancel()
		}
	}
}

// askBeforeHandshake rules on a connection to name, or to its address if that is the zero value. The guest's
// connect waits meanwhile, so that a denial looks as it always does, and a closed port looks closed.
func (g *Gateway) askBeforeHandshake(attempt *netstack.Attempt, r policy.Request, name policy.Name) ruling {
	ctx, cancel := context.WithCancel(g.ctx)
	defer cancel()
	done := make(chan ruling, 1)
	go func() {
		done <- g.ask(ctx, r, func(r policy.Request) ruling { return g.judgeClaim(ctx, r, name.String()) })
	}()
	delay := time.NewTimer(cmp.Or(g.cfg.handshakeDelay, handshakeDelay))
	defer delay.Stop()
	select {
	case result := <-done:
		return result
	case <-delay.C:
	}
	guest, err := attempt.Hold()
	for err == nil && len(done) == 0 && sleep(ctx, hangUpInterval) {
		if _, ended := guest.HungUp(); ended {
			err = errGaveUp
		}
	}
	if err != nil {
		cancel()
	}
	return <-done
}

// judgeAsking is judge, with a person's answer where the policy calls for one. An answer about a host holds
// for the rest of the connection, as it does under TLS.
func (c *httpConn) judgeAsking(r *http.Request, request policy.Request) ruling {
	request.AllowedOnce = cmp.Or(c.allowedOnce.Load(), request.AllowedOnce)
	result := c.g.ask(mayWait(r), request, func(request policy.Request) ruling { return c.judge(r, request) })
	for once := result.request.AllowedOnce; once != nil; once = once.AllowedOnce {
		if once.Method == "" {
			host := *once
			host.AllowedOnce = nil
			c.allowedOnce.Store(&host)
			break
		}
	}
	return result
}

// askAboutOperations is decideOperations, with a person's answer where the policy calls for one. Meanwhile the rest
// of the body stays with the guest.
func (g *Gateway) askAboutOperations(r *http.Request, request policy.Request, ops []policy.Operation) (whole ruling, each []ruling) {
	return g.askAbout(mayWait(r), request, func(request policy.Request) (ruling, []ruling) { return g.decideOperations(request, ops) })
}
