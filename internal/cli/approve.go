package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/inbox"
)

// settleTime is how long keys are ignored after a question has given way to another by itself. The guest can
// bring that about, and a key that is on its way was meant for the first.
const settleTime = time.Second

func approveCommand() *cli.Command {
	return &cli.Command{
		Name:      "approve",
		Usage:     "answer waiting requests, and allow what was denied, on a key press",
		ArgsUsage: "[BOX]",
		Description: "Watches one sandbox until it stops, or all of them. A request that waits, in egress.mode=ask, can be\n" +
			"allowed once or always, or denied. It also asks once about each rule that would lift a denial, from the\n" +
			"last five minutes on. A denied request has failed, so the sandbox must repeat it.\n\n" +
			"With a flag, it answers one request that `agentbox pending` lists, and exits.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: string(ask.Once), Usage: "let the request `ID` through, and ask again next time"},
			&cli.StringFlag{Name: string(ask.Always), Usage: "add the rule that allows the request `ID`"},
			&cli.StringFlag{Name: string(ask.No), Usage: "deny the request `ID`, and ask again next time"},
		},
		Action: approve,
	}
}

var (
	answerKeys = map[rune]ask.Answer{'o': ask.Once, 'a': ask.Always, 'n': ask.No}
	outcomes   = map[ask.Answer]string{ask.Once: "allowed once", ask.Always: "allowed", ask.No: "denied"}
)

func approve(c *cli.Context) (err error) {
	given := slices.DeleteFunc([]ask.Answer{ask.Once, ask.Always, ask.No}, func(a ask.Answer) bool { return !c.IsSet(string(a)) })
	if len(given) > 1 {
		return usagef(c, "choose one of --once, --always and --no")
	}
	var only boxes.Box
	if c.Args().Present() || len(given) == 1 {
		only, err = onlyBox(c)
		if err != nil {
			return err
		}
		if !only.Socket.Running() {
			return fmt.Errorf("%s is not running; `agentbox log --denied` lists what it was denied", only)
		}
	}
	if len(given) == 1 {
		return answerByID(c, only, given[0])
	}
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM)
	defer stop()
	a := &approver{out: c.App.Writer, inbox: inbox.New(hostPresets(c))}
	defer a.inbox.Close()
	a.keys, err = openKeyboard(os.Stdin)
	if err != nil {
		return fmt.Errorf("set up the terminal: %w", err)
	}
	defer a.keys.close()

	for first := true; err == nil && ctx.Err() == nil; first = false {
		running := []boxes.Box{only}
		if !c.Args().Present() {
			running, err = hostDirs.Running(ctx)
		} else if !only.Socket.Running() {
			a.finish("")
			fmt.Fprintf(a.out, "%s has stopped.\n", only)
			return nil
		}
		err = errors.Join(err, a.inbox.Update(running))
		if first { // Not before it is attached.
			fmt.Fprintln(a.out, "Waiting for denials and requests; Ctrl-C ends.")
		}
		if err == nil {
			err = a.step(ctx)
		}
	}
	a.finish("")
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func answerByID(c *cli.Context, b boxes.Box, answer ask.Answer) error {
	id := strings.ToLower(strings.TrimSpace(c.String(string(answer))))
	if err := b.Socket.Answer(id, answer); err != nil {
		return fmt.Errorf("%s: %q: %w; see `agentbox pending %s`", b, id, err, b.Arg())
	}
	_, err := fmt.Fprintf(c.App.Writer, "%s: %s %s\n", b, outcomes[answer], id)
	return err
}

// approver asks one question at a time.
type approver struct {
	out   io.Writer
	keys  *keyboard
	inbox *inbox.Inbox
	// shown is the prompt on the screen, if any. Keys count from settled on.
	shown   *prompt
	settled time.Time
}

type prompt struct {
	id, text string
	// stale is what to say if it is no longer the one to ask.
	stale string
	// press returns the outcome, or "" for a key that means nothing.
	press func(key rune) (string, error)
}

// step shows the right prompt, and waits a moment for a key. It returns io.EOF if the user has had enough.
func (a *approver) step(ctx context.Context) error {
	next := a.choose()
	if a.shown != nil && (next == nil || next.id != a.shown.id) {
		a.finish(a.shown.stale)
		a.settled = time.Now().Add(settleTime)
	}
	if next == nil {
		time.Sleep(pollInterval)
		return nil
	}
	if a.shown == nil {
		discardTyped(a.keys.file)
		fmt.Fprint(a.out, "\n"+next.text)
		a.shown = next
	}
	key, pressed, err := a.keys.poll(ctx)
	switch {
	case err != nil || !pressed:
		return err
	case key == 'q':
		return io.EOF
	case a.keys.saved != nil && time.Now().Before(a.settled):
		return nil
	}
	if outcome, err := a.shown.press(key); err != nil {
		a.finish("failed: " + audit.Printable(err.Error()))
	} else if outcome != "" {
		a.finish(outcome)
	}
	return nil
}

func (a *approver) finish(outcome string) {
	if a.shown != nil {
		fmt.Fprintln(a.out, outcome)
		a.shown = nil
	}
}

// choose prefers what waits to what has failed, and then the prompt that is shown.
func (a *approver) choose() *prompt {
	var all []*prompt
	for _, w := range a.inbox.Waiting() {
		all = append(all, a.waitingPrompt(w))
	}
	if len(all) == 0 {
		for _, d := range a.inbox.Denials() {
			if _, ok := d.Change(); ok {
				all = append(all, a.denialPrompt(d))
			}
		}
	}
	if len(all) == 0 {
		return nil
	}
	return all[max(0, slices.IndexFunc(all, func(p *prompt) bool { return a.shown != nil && p.id == a.shown.id }))]
}

func (a *approver) waitingPrompt(w inbox.Waiting) *prompt {
	return &prompt{
		id: w.ID, stale: "no longer waiting",
		text: fmt.Sprintf("%s is waiting for %s, for another %v\n  allow it? [o]nce, [a]lways (adds %s), [n]o, [q]uit: ", w.Box, w.Request, timeLeft(w.Pending), w.Rule),
		press: func(key rune) (string, error) {
			if answer, ok := answerKeys[key]; ok {
				return outcomes[answer], a.inbox.Answer(w, answer)
			}
			return "", nil
		},
	}
}

func (a *approver) denialPrompt(d inbox.Denial) *prompt {
	change, _ := d.Change()
	r := d.Record
	r.Fix = ""
	return &prompt{
		id: d.Box.Key + d.Key(), stale: "skipped",
		text: fmt.Sprintf("%s was denied %s %s\n  %s %s? [y]es, [n]o, [q]uit: ", d.Box, r.Kind, r.Describe(), change.Action, change.Rules),
		press: func(key rune) (string, error) {
			switch key {
			case 'y':
				defer a.inbox.Dismiss(d)
				return "allowed", a.inbox.Allow(d)
			case 'n':
				a.inbox.Dismiss(d)
				return "still denied", nil
			}
			return "", nil
		},
	}
}
