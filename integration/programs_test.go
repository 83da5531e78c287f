package integration

import (
	"regexp"
	"strings"
	"testing"
)

// These two run for each sandbox, the shim's program five times, so all that they link costs time and memory.
func TestTheShimAndTheAgentStaySmall(t *testing.T) {
	t.Parallel()
	forTheCommand := regexp.MustCompile(`(?m)^.*(/containerd/v2/client|/internal/(cli|manager|images)|charm|tcell|tview|urfave|modelcontextprotocol).*$`)
	linked := run("go", "list", "-deps", "../cmd/containerd-shim-agentbox-v1", "../cmd/agentbox-agent").ok(t)
	if found := forTheCommand.FindAllString(linked, -1); len(found) > 0 {
		t.Errorf("they link %v, which only the agentbox command should", found)
	}

	const limit = 2 << 20
	trace := run("env", "GODEBUG=inittrace=1", "containerd-shim-agentbox-v1", "-v").stderr
	var total float64
	var largest []string
	for _, init := range regexp.MustCompile(`(?m)^init \S+ .* (\d+) bytes.*$`).FindAllStringSubmatch(trace, -1) {
		bytes := number(t, init[1])
		if total += bytes; bytes > limit/40 {
			largest = append(largest, init[0])
		}
	}
	if total == 0 || total > limit {
		t.Errorf("the shim allocates %.0f bytes before main; use lazyregexp or sync.OnceValue in\n%s", total, strings.Join(largest, "\n"))
	}
}
