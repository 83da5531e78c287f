package integration

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/internal/audit"
)

// toolServer answers as an MCP server that has two tools.
func toolServer(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "application/json")
	if strings.Contains(string(body), "tools/list") {
		fmt.Fprint(w, `{"id":1,"result":{"tools":[{"name":"search_code"},{"name":"drop"}]}}`)
		return
	}
	fmt.Fprint(w, `{"id":1,"result":"done"}`)
}

func TestAnAgentDoesOnlyWhatIsListedOnAllowedHosts(t *testing.T) {
	t.Parallel()
	api, _ := newNames()
	git, forge, mcp := "git."+api, "forge."+api, "mcp."+api
	k := newKey(t, api, git, forge)
	backend, repo := gitServer(t)
	model := serveSite(t, k.greet, api)
	serveSite(t, k.guard(backend), git)
	graphQL := serveSite(t, k.greet, forge)
	tools := serveSite(t, toolServer, mcp)
	registry := serveSite(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "a crate") }, "index.crates.io")
	pushes := annotate("git.push", git+"/repo:agent/*")

	run(nerdctlRun(lab.Agentbox, "true", allow(git, git+":22"), pushes)...).fails(t, "is a way round git.push")

	b := startClients(t, allow(api, git, mcp, "POST "+forge+"/graphql#mutation=addComment", "@crates-install"), k.flag(), pushes,
		annotate("secrets.exclusive", "true"), annotate("mcp.tools", mcp+":search_*"), "-e", "GIT="+git)
	post := func(url, body string) result {
		return b.sh("curl -sS --fail-with-body -m 60 --json '" + body + "' https://" + url)
	}

	b.get(withToken+"https://"+api).prints(t, "welcome")
	b.get(withToken+"-H 'X-Api-Key: a-strangers' https://"+api+"/upload").fails(t, "403")

	head := b.sh(`set -e; cd; git clone -q git@$GIT:repo.git; cd repo; git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m one
		git push -q origin HEAD:agent/fix; git rev-parse HEAD`).ok(t)
	b.sh("cd ~/repo; git push origin HEAD:main").fails(t, "! [remote rejected]", "add io.agentbox.git.push="+git+"/repo:main")
	run("git", "-C", repo, "for-each-ref", "--format=%(refname) %(objectname)").prints(t, "refs/heads/agent/fix "+head)

	post(forge+"/graphql "+withToken, `{"query": "mutation { addComment { id } }"}`).prints(t, "welcome")
	post(forge+"/graphql "+withToken, `{"query": "mutation { addComment: mergePullRequest { id } }"}`).fails(t, "the mutation mergePullRequest")

	post(mcp, `{"id": 1, "method": "tools/list"}`).prints(t, `{"id":1,"result":{"tools":[{"name":"search_code"}]}}`)
	post(mcp, `{"id": 1, "method": "tools/call", "params": {"name": "search_code"}}`).says(t, "done")
	drop := `[{"id": 1, "method": "tools/call", "params": {"name": "drop"}}]`
	post(mcp, drop).fails(t, "add io.agentbox.mcp.tools="+mcp+":drop")

	b.get("https://index.crates.io/de/mo/demo").prints(t, "a crate")
	b.get("-X PUT https://index.crates.io/new").fails(t, "403")

	if got := []int{len(model.Requests()), len(graphQL.Requests()), len(tools.Requests()), len(registry.Requests())}; !slices.Equal(got, []int{1, 1, 2, 1}) {
		t.Errorf("the servers saw %v requests", got)
	}
	eventually(t, "/new", "agentbox", "log", "--denied", b.name)
	if records := logged(t, b.name, func(r audit.Record) bool {
		return r.Kind == audit.KindPush && r.Verdict == audit.Allow && r.Ref == "refs/heads/agent/fix" && r.Old == strings.Repeat("0", 40) && r.New == head
	}); len(records) != 1 {
		t.Errorf("the log has %v of the push", records)
	}
	agentbox("log", b.name).says(t, "tool search_code", "tool drop", "mutation addComment", "not the sandbox's own")
	agentbox("policy", "suggest", "--denied", b.name).says(t, "/graphql#mutation=addComment",
		"io.agentbox.git.push="+git+"/repo:agent/*,"+git+"/repo:main", "io.agentbox.mcp.tools="+mcp+":drop,"+mcp+":search_code")

	agentbox("allow", b.name, git+":22").fails(t, "is a way round git.push")
	agentbox("allow", "--push", b.name, git+"/repo:main").ok(t)
	agentbox("allow", "--tool", b.name, mcp+":drop").ok(t)
	b.sh("cd ~/repo; git push -q origin HEAD:main").ok(t)
	post(mcp, drop).says(t, "done")
	agentbox("policy", "show", b.name).says(t, "secrets.exclusive", git+"/repo:main", "from a live allow-tools")
	agentbox("report", b.name).says(t, "Pushes, mutations and tool calls", "a push to refs/heads/main; allowed since", "the tool drop; allowed since")
}
