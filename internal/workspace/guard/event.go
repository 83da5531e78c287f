package guard

import (
	"bufio"
	"encoding/json"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/workspace/guard/enforce"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/policy"
)

// Event is something that the guest did to a file.
type Event = enforce.Event

// eventDelay gathers events, so that a busy guest does not wake the shim for each file.
const eventDelay = 50 * time.Millisecond

// reportOverrides returns a store's OnRecord.
func reportOverrides(c Config, report func(Event)) func(string, *held.Entry) {
	return func(name string, e *held.Entry) {
		// In review mode the guard only carries out the guest's writes, but for files that it merges. An object never changes.
		if (c.Mode == policy.Direct || e == nil || e.Config != nil) && !strings.Contains("/"+name, "/.git/objects/") {
			report(Event{Path: []byte(name), Override: true})
		}
	}
}

// outbox sends events as JSON Lines.
type outbox struct {
	mu sync.Mutex
	w  *bufio.Writer
}

func newOutbox(w io.Writer) *outbox { return &outbox{w: bufio.NewWriterSize(w, 32<<10)} }

// add drops an event that cannot be written, since then the shim is gone.
func (o *outbox) add(e Event) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.w.Buffered() == 0 {
		time.AfterFunc(eventDelay, o.flush)
	}
	_ = json.NewEncoder(o.w).Encode(e)
}

// serveFlushes answers each request behind the events that have gathered, until there are no more.
func (o *outbox) serveFlushes(from io.Reader) {
	for requests := bufio.NewReader(from); ; {
		if _, err := requests.ReadBytes(flushRequest); err != nil {
			return
		}
		o.mu.Lock()
		_ = o.w.WriteByte('\n')
		_ = o.w.Flush()
		o.mu.Unlock()
	}
}

func (o *outbox) flush() {
	o.mu.Lock()
	defer o.mu.Unlock()
	_ = o.w.Flush()
}
