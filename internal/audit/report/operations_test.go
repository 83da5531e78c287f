package report

import (
	"fmt"
	"testing"

	"github.com/agentbox/agentbox/internal/audit"
)

func TestPushesToolsAndMutationsAreSuggestedAndApproved(t *testing.T) {
	record := func(kind audit.Kind, path string, r audit.Record) audit.Record {
		r.Kind, r.Host, r.Port, r.Method, r.Path, r.Verdict = kind, "a.test", 443, "POST", path, audit.Allow
		if r.Fix != "" {
			r.Verdict, r.Fix = audit.Deny, "io.agentbox."+r.Fix
		}
		return r
	}
	const push, merge = "/app.git/git-receive-pack", "POST a.test/graphql#mutation=merge"
	records := []audit.Record{
		record(audit.KindPush, push, audit.Record{Ref: "refs/heads/agent/a", New: "1", Rule: "a.test/app:agent/*"}),
		record(audit.KindMCP, "/", audit.Record{Tool: "search_code", Rule: "a.test:search_*"}),
		record(audit.KindGraphQL, "/graphql", audit.Record{Mutation: "add", Rule: "POST a.test/graphql#mutation=add"}),
		record(audit.KindPush, push, audit.Record{Ref: "refs/heads/443", New: "1", Fix: "git.push=a.test/app:443"}),
		record(audit.KindMCP, "/", audit.Record{Tool: "drop", Fix: "mcp.tools=a.test:drop"}),
		record(audit.KindGraphQL, "/graphql", audit.Record{Mutation: "merge", Fix: "egress.allow=" + merge}),
	}
	for withDenied, want := range map[bool]string{
		false: "map[egress.allow:[POST a.test/graphql#mutation=add] git.push:[a.test/app:agent/*] mcp.tools:[a.test:search_code]]",
		true:  "map[egress.allow:[POST a.test/graphql#mutation=add " + merge + "] git.push:[a.test/app:443 a.test/app:agent/*] mcp.tools:[a.test:drop a.test:search_code]]",
	} {
		if got := fmt.Sprint(Suggest(records, withDenied).Annotations); got != want {
			t.Errorf("with denials %t: got %s", withDenied, got)
		}
	}

	approvals, err := NewApprovals(nil)
	if err != nil {
		t.Fatal(err)
	}
	approvals.Note(audit.Record{Kind: audit.KindPolicy, Action: "allow", Rule: "POST a.test/graphql#mutation=other"})
	for i, change := range [][2]string{{"allow-push", "a.test/app:443"}, {"allow-tools", "a.test:drop"}, {"allow", merge}} {
		before := approvals.Covers(records[3+i])
		approvals.Note(audit.Record{Kind: audit.KindPolicy, Action: change[0], Rule: change[1]})
		if after := approvals.Covers(records[3+i]); before || !after {
			t.Errorf("%s: covered before %t, and after %t", change, before, after)
		}
	}
}
