package integration

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/internal/audit"
)

// toolServer answers as an MCP server that has two tools.
func toolServer(w http.ResponseWriter, r *http.Request) {
	var message struct {
		ID     json.RawMessage
		Method string
	}
	_ = json.NewDecoder(r.Body).Decode(&message) // A batch gets the last answer.
	result := `"content":[{"type":"text","text":"done"}]`
	switch {
	case r.Method != http.MethodPost:
		w.WriteHeader(http.StatusMethodNotAllowed)
		return
	case strings.HasPrefix(message.Method, "notifications/"):
		w.WriteHeader(http.StatusAccepted)
		return
	case message.Method == "initialize":
		result = `"protocolVersion":"2025-03-26","capabilities":{"tools":{}},"serverInfo":{"name":"mock","version":"1"}`
	case message.Method == "tools/list":
		result = `"tools":[{"name":"search_code","inputSchema":{"type":"object"}},{"name":"drop","inputSchema":{"type":"object"}}]`
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%s,"result":{%s}}`, cmp.Or(string(message.ID), "null"), result)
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

	post(mcp, `{"id": 1, "method": "tools/list"}`).says(t, `"tools":[{"name":"search_code","inputSchema":{"type":"object"}}]`)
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

const mcpClient = `const sdk = (path) => require("/clients/node_modules/@modelcontextprotocol/sdk/dist/cjs/client/" + path);
(async () => {
	const client = new (sdk("index").Client)({name: "agent", version: "1"});
	await client.connect(new (sdk("streamableHttp").StreamableHTTPClientTransport)(new URL(process.argv[1])));
	console.log("listed: " + (await client.listTools()).tools.map((tool) => tool.name) + ".");
	for (const name of ["drop", "search_code"]) console.log(await client.callTool({name}).then(JSON.stringify, String));
	await client.close();
})()`

// It is not parallel, since other tests may have mocks of their own under the presets' names.
func TestGHAndNPMAndTheMCPSDKInASandbox(t *testing.T) {
	slow(t)
	mcp, _ := newNames()
	serveSite(t, toolServer, mcp)
	k := newKey(t, "api.github.com")
	serveSite(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var data string
		switch {
		case r.Header.Get("Authorization") != "token "+k.value || strings.Contains(string(body), "mergePullRequest"):
			t.Errorf("GitHub got %s", body)
		case strings.Contains(string(body), "PullRequestByNumber"):
			data = `"repository": {"pullRequest": {"id": "PR", "number": 1, "state": "OPEN", "mergeStateStatus": "CLEAN"}}`
		case strings.Contains(string(body), "addComment"):
			data = `"addComment": {"commentEdge": {"node": {"url": "the-comment"}}}`
		}
		fmt.Fprintf(w, `{"data": {%s}}`, data)
	}, "api.github.com")

	dir := t.TempDir()
	check(t, os.Mkdir(dir+"/package", 0o755))
	writeFile(t, dir+"/package/package.json", `{"name": "demo", "version": "1.0.0"}`)
	run("tar", "-C", dir, "-czf", dir+"/demo.tgz", "package").ok(t)
	registry := strings.Fields(agentbox("preset", "show", "npm").ok(t))[0]
	serveSite(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodPut:
			t.Errorf("%s was published", r.URL)
		case r.URL.Path == "/demo":
			fmt.Fprintf(w, `{"name": "demo", "versions": {"1.0.0": {"name": "demo", "version": "1.0.0", "dist": {"tarball": "https://%s/demo.tgz"}}}}`, registry)
		case r.URL.Path == "/demo.tgz":
			http.ServeFile(w, r, dir+"/demo.tgz")
		default:
			fmt.Fprint(w, "{}")
		}
	}, registry)

	b := startClients(t, allow("@github-pr", "@npm-install", mcp), k.flag(), annotate("secrets.exclusive", "true"), annotate("mcp.tools", mcp+":search_*"),
		"-v", fromMake(t, "AGENTBOX_LAB_CLIENTS")+":/clients:ro", "-e", "GH_REPO=acme/app", "-e", "npm_config_update_notifier=false", "-e", "npm_config_globalconfig=/dev/null")
	b.slowly(3*patience, "GH_TOKEN=$TOKEN /clients/gh pr comment 1 --body done").prints(t, "the-comment")
	b.slowly(3*patience, "GH_TOKEN=$TOKEN /clients/gh pr merge 1 --squash").fails(t, "no rule allows the mutation mergePullRequest")
	b.slowly(3*patience, `mkdir ~/app; cd ~/app; echo '{"name": "app", "version": "1.0.0"}' >package.json; npm install demo`).says(t, "added 1 package", "found 0 vulnerabilities")
	b.slowly(3*patience, "cd ~/app; npm publish --//"+registry+"/:_authToken=a-strangers").fails(t, "403")
	b.slowly(3*patience, "node -e '"+mcpClient+"' https://"+mcp).says(t, "listed: search_code.", "add io.agentbox.mcp.tools="+mcp+":drop", `"text":"done"`)
}
