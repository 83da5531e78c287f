package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/dashboard"
	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/inbox"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/plural"
	"github.com/agentbox/agentbox/policy"
)

const (
	// maxWriteRows is how many of a sandbox's held writes get a row of their own.
	maxWriteRows = 10
	// Held writes are read from disk every heldInterval, or so seldom that it takes one part in heldShare of the time.
	heldInterval = 2 * time.Second
	heldShare    = 20
)

func watchCommand() *cli.Command {
	return &cli.Command{
		Name:  "watch",
		Usage: "show what all sandboxes wait for, were denied and hold, and decide each with a key",
		Description: "The arrows, j and k select a row. The last line has the keys that decide it, and q quits. A held write is\n" +
			"shown in full, and confirmed, before it is applied.",
		Action: watch,
	}
}

func watch(c *cli.Context) error {
	if c.Args().Present() {
		return usagef(c, "watch takes no arguments; `agentbox approve BOX` follows one sandbox")
	}
	if !isTerminal(os.Stdin) || !isTerminal(c.App.Writer) || os.Getenv("TERM") == "dumb" {
		return errors.New("watch needs a terminal that it can draw on; without one, use `agentbox pending`, `approve` and `diff`")
	}
	if _, err := hostDirs.List(c.Context); err != nil {
		return err
	}
	w := &watcher{c: c, inbox: inbox.New(hostPresets(c))}
	return dashboard.Run(c.Context, w.view, w.inbox.Close)
}

// watcher turns the sandboxes' state into the dashboard's rows.
type watcher struct {
	c     *cli.Context
	inbox *inbox.Inbox

	// held is as it was last read, and is read again at heldDue.
	held    []dashboard.Item
	heldErr error
	heldDue time.Time
}

func (w *watcher) view(afterAction bool) dashboard.View {
	running, err := hostDirs.Running(w.c.Context)
	err = errors.Join(err, w.inbox.Update(running))
	if began := time.Now(); afterAction || began.After(w.heldDue) {
		w.readHeld()
		w.heldDue = time.Now().Add(max(heldInterval, heldShare*time.Since(began)))
	}

	waiting, denied := dashboard.Section{Title: "Waiting", Urgent: true}, dashboard.Section{Title: "Denied"}
	for _, q := range w.inbox.Waiting() {
		waiting.Items = append(waiting.Items, w.waitingItem(q))
	}
	for _, d := range slices.Backward(w.inbox.Denials()) {
		denied.Items = append(denied.Items, w.denialItem(d))
	}
	var names []string
	for _, b := range running {
		names = append(names, b.String())
	}
	// Denials come last, since there may be many.
	v := dashboard.View{Title: "agentbox: no sandbox is running", Sections: []dashboard.Section{waiting, {Title: "Held writes", Items: w.held}, denied}}
	if len(names) > 0 {
		v.Title = fmt.Sprintf("agentbox: %d running: %s", len(names), strings.Join(names, ", "))
	}
	if err = errors.Join(err, w.heldErr); err != nil {
		v.Problem = err.Error()
	}
	return v
}

func (w *watcher) waitingItem(q inbox.Waiting) dashboard.Item {
	item := dashboard.Item{
		ID: q.ID, Owner: q.Box.String(), Text: q.Request, Note: fmt.Sprintf("%s, %v left", plural.Count(q.Count, "request"), timeLeft(q.Pending)),
		Detail: []string{fmt.Sprintf("%s is waiting for %s", q.Box, q.Request), "Always adds " + q.Fix},
	}
	for _, answer := range []ask.Answer{ask.Once, ask.Always, ask.No} {
		item.Actions = append(item.Actions, dashboard.Action{Label: string(answer), Do: func() (string, error) {
			return fmt.Sprintf("%s: %s %s", q.Box, outcomes[answer], q.Request), w.inbox.Answer(q, answer)
		}})
	}
	if q.Method == "" && q.Fix == (policy.Fix{Key: report.KeyAllow, Rule: q.Rule}).String() {
		item.Actions = append(item.Actions, dashboard.Action{Label: "block", Do: func() (string, error) {
			return fmt.Sprintf("%s: blocked %s, until `agentbox allow`", q.Box, q.Rule), q.Box.Socket.Apply(policy.Change{Action: policy.ActionRevoke, Rules: q.Rule})
		}})
	}
	return item
}

func (w *watcher) denialItem(d inbox.Denial) dashboard.Item {
	r := d.Record
	r.Fix, r.Count = "", 0
	item := dashboard.Item{
		ID: d.Box.Key + " " + d.Key(), Owner: d.Box.String(), Text: r.Describe(),
		Note:   fmt.Sprintf("%s, %s", plural.Count(int(d.Count), "time"), r.Time.Local().Format(time.TimeOnly)),
		Detail: []string{fmt.Sprintf("%s was denied %s %s", d.Box, r.Kind, r.Describe())},
	}
	if change, ok := d.Change(); ok {
		item.Detail = append(item.Detail, "Allow adds "+d.Record.Fix)
		item.Actions = []dashboard.Action{{Label: "allow", Do: func() (string, error) {
			return fmt.Sprintf("%s: allowed %s; the sandbox must repeat its request", d.Box, change.Rules), w.inbox.Allow(d)
		}}}
	}
	item.Actions = append(item.Actions, dashboard.Action{Label: "no, hide it", Do: func() (string, error) {
		w.inbox.Dismiss(d)
		return fmt.Sprintf("%s: %s is still denied", d.Box, r.Destination()), nil
	}})
	return item
}

func (w *watcher) readHeld() {
	var all []boxes.Box
	all, w.heldErr = hostDirs.List(w.c.Context)
	w.held = nil
	for _, b := range all {
		writes, err := inbox.HeldWrites(b)
		w.heldErr = errors.Join(w.heldErr, err)
		for _, write := range writes[:min(len(writes), maxWriteRows)] {
			w.held = append(w.held, w.heldItem(b, write.Kind+" "+escape.Unambiguous(write.Path), write.Path))
		}
		if len(writes) > maxWriteRows {
			w.held = append(w.held, w.heldItem(b, fmt.Sprintf("all of its %d writes", len(writes))))
		}
	}
}

// heldItem leaves the decision to apply and discard, which show exactly what they are about to do.
func (w *watcher) heldItem(b boxes.Box, text string, paths ...string) dashboard.Item {
	action := func(command string, confirmed func() bool) dashboard.Action {
		return dashboard.Action{Label: command, UsesTerminal: true, Do: func() (string, error) {
			app := w.c.App
			fmt.Fprintf(app.Writer, "\n%s holds: %s\n", b, text)
			if !confirmed() {
				return "Nothing was changed.", nil
			}
			status := runWithInput(slices.Concat([]string{app.Name, command, "--", b.Key}, paths), app.Reader, app.Writer, app.ErrWriter)
			fmt.Fprint(app.Writer, "Press Enter to go back. ")
			_, _ = bufio.NewReader(app.Reader).ReadString('\n') // The dashboard finds out if the terminal has gone.
			if status != 0 {
				return "", fmt.Errorf("%s did not finish; see `agentbox diff %s`", command, b.Arg())
			}
			return fmt.Sprintf("%s: %s has finished", b, command), nil
		}}
	}
	return dashboard.Item{
		ID: b.Key + " " + text, Owner: b.String(), Text: text,
		Detail: []string{fmt.Sprintf("%s holds: %s", b, text), "Apply shows the change, and asks before it writes to the host."},
		Actions: []dashboard.Action{
			action("apply", func() bool { return true }),
			action("discard", func() bool { return confirm(w.c, "Drop that for good?") }),
		},
	}
}
