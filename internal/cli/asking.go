package cli

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/util/termnotice"
)

// alertInterval keeps a guest from ringing the bell at will.
const alertInterval = 5 * time.Second

// attachForAsking counts the caller as attached to a sandbox, until detach is called. The sandbox's output
// must go to the terminal through out, which tells the person when a request waits.
func attachForAsking(c *cli.Context, b boxes.Box, terminal io.Writer) (out io.Writer, detach func(), err error) {
	status, err := b.Socket.Status()
	if err != nil || status.Policy.AskWhen == "" {
		return terminal, func() {}, about(b, err)
	}
	ctx, cancel := context.WithCancel(c.Context)
	lists, err := b.Socket.Attach(ctx)
	if err != nil {
		cancel()
		return terminal, func() {}, about(b, err)
	}
	w, done := termnotice.NewWriter(terminal), make(chan struct{})
	go func() {
		defer close(done)
		defer w.Show("", false)
		var known []ask.Pending
		var alerted time.Time
		for list := range lists {
			alert := time.Since(alerted) > alertInterval && slices.ContainsFunc(list, func(p ask.Pending) bool {
				return !slices.ContainsFunc(known, func(old ask.Pending) bool { return old.ID == p.ID })
			})
			if alert {
				alerted = time.Now()
			}
			known = list
			w.Show(waitingNotice(b, list), alert)
		}
	}()
	return w, func() { cancel(); <-done }, nil
}

func waitingNotice(b boxes.Box, list []ask.Pending) string {
	if len(list) == 0 {
		return ""
	}
	what := fmt.Sprintf("%.80s waits", list[0].Request)
	if len(list) > 1 {
		what = fmt.Sprintf("%d requests wait", len(list))
	}
	return fmt.Sprintf("agentbox: %s, run `agentbox approve %s`", what, b.Arg())
}
