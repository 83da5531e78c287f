package ask

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/agentbox/agentbox/internal/audit"
)

// The guest decides when there is a question, and must not be able to run the host's command at will.
const (
	hookBurst    = 10
	hookInterval = 10 * time.Second
	hookTimeout  = 30 * time.Second
)

// Hook runs the host's ask.notify command for each new question, one at a time.
type Hook struct {
	command []string
	sandbox Sandbox
	log     func(audit.Record)
	news    chan Pending
}

// Sandbox says whose a question is. Name is what the agentbox command takes.
type Sandbox struct {
	ID   string `json:"sandbox"`
	Name string `json:"name"`
}

// NewHook returns a hook, which does nothing if the command is empty.
func NewHook(command []string, sandbox Sandbox, log func(audit.Record)) *Hook {
	return &Hook{command: command, sandbox: sandbox, log: log, news: make(chan Pending, maxQuestions)}
}

// Notify is [Config.Notify]. It drops the oldest question if too many are yet to be told of.
func (h *Hook) Notify(p Pending) {
	for len(h.command) > 0 {
		select {
		case h.news <- p:
			return
		default:
		}
		select {
		case <-h.news:
		default:
		}
	}
}

// Run runs the command until ctx ends, for the questions that are still waiting when their turn comes.
func (h *Hook) Run(ctx context.Context, waiting func() []Pending) {
	limit := rate.NewLimiter(rate.Every(hookInterval), hookBurst)
	for len(h.command) > 0 && limit.Wait(ctx) == nil {
		p, ok := h.next(ctx, waiting)
		if !ok {
			return
		}
		if err := h.run(ctx, p); err != nil && ctx.Err() == nil {
			h.log(audit.Record{Source: audit.Host, Kind: audit.KindAsk, Host: p.Host, Port: p.Port, Error: fmt.Sprintf("the host's ask.notify, %s: %v", h.command[0], err)})
		}
	}
}

func (h *Hook) next(ctx context.Context, waiting func() []Pending) (Pending, bool) {
	for {
		select {
		case <-ctx.Done():
			return Pending{}, false
		case p := <-h.news:
			for _, current := range waiting() {
				if current.ID == p.ID {
					return current, true
				}
			}
		}
	}
}

// run puts none of the guest's text in the arguments, where a shell or an option parser might read it.
func (h *Hook) run(ctx context.Context, p Pending) error {
	input, err := json.Marshal(struct {
		Version int `json:"v"`
		Sandbox
		Pending
	}{1, h.sandbox, p})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, hookTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, h.command[0], h.command[1:]...)
	cmd.Stdin = bytes.NewReader(append(input, '\n'))
	cmd.Env = append(os.Environ(), "AGENTBOX_SANDBOX="+h.sandbox.Name, "AGENTBOX_ID="+p.ID, "AGENTBOX_REQUEST="+p.Request, "AGENTBOX_RULE="+p.Rule)
	cmd.Dir = "/" // not the container's bundle
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	if err := cmd.Run(); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	return nil
}
