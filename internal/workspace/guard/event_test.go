package guard

import (
	"bytes"
	"strings"
	"testing"
)

func TestAFlushIsAnsweredBehindTheEventsThatHaveGathered(t *testing.T) {
	var sent bytes.Buffer
	o := newOutbox(&sent)
	o.add(Event{Path: []byte("a"), Action: "write", Outcome: "written"})
	// The line feed is what can be left of the Config.
	o.serveFlushes(strings.NewReader("\n\x00\x00"))
	o.mu.Lock()
	defer o.mu.Unlock()
	if want := `{"path":"YQ==","action":"write","outcome":"written"}` + "\n\n\n"; sent.String() != want {
		t.Errorf("it sent %q, want %q", sent.String(), want)
	}
}
