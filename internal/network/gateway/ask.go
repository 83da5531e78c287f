package gateway

import (
	"cmp"
	"context"
	"errors"
	"net/http"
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
	result := judge(r)
	for round := 0; result.Ask && round < maxRounds; round++ {
		q := policy.QuestionAbout(result.request, result.Decision)
		once, err := g.await(ctx, q)
		if err != nil {
			return result.deniedSince(err)
		}
		if once {
			r.AllowedOnce = &q.Request
		}
		result = judge(r)
	}
	result.Ask = false
	return result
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
	r.Reason, r.Ask = r.Reason+", and "+cause.Error(), false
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
	if once := result.request.AllowedOnce; once != nil && once.Method == "" {
		c.allowedOnce.Store(once)
	}
	return result
}
