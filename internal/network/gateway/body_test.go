package gateway

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/agentbox/agentbox/internal/network/gateway/inspect"
	"github.com/agentbox/agentbox/policy"
)

// recorder is a mock that remembers each request that reaches it, as "METHOD URL BODY".
type recorder struct {
	mu   sync.Mutex
	seen []string
}

func (rec *recorder) wrap(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		rec.mu.Lock()
		rec.seen = append(rec.seen, fmt.Sprintf("%s %s%s %s", r.Method, r.Host, r.URL, body))
		rec.mu.Unlock()
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		next(w, r)
	}
}

// take returns and forgets what has been seen.
func (rec *recorder) take() string {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	seen := strings.Join(rec.seen, "\n")
	rec.seen = nil
	return seen
}

const passed = "200 OK passed"

// rulesLab is a lab in which the forges' names lead to a mock too.
type rulesLab struct {
	*tlsLab
	recorder
}

// newRulesLab serves handler on both web ports. If that is nil, every answer is "passed".
func newRulesLab(t *testing.T, handler http.HandlerFunc, config string, annotations ...string) *rulesLab {
	l := &rulesLab{tlsLab: newTLSLab(t, config, annotations...)}
	for _, name := range []string{"github.com.", "api.github.com.", "gitlab.com.", "git.corp.test."} {
		l.setZone(name, "A "+serverIP)
	}
	if handler == nil {
		handler = func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "passed") }
	}
	l.serveTLS(serverIP+":443", l.public, true, l.wrap(handler))
	l.serveWeb(serverIP+":80", l.wrap(handler))
	return l
}

// send makes a request over both versions of HTTP. It must reach the server unchanged if want is passed, and
// otherwise not at all. Its type is JSON unless headers name another.
func (l *rulesLab) send(request, body, want string, headers ...string) {
	l.t.Helper()
	method, url, _ := strings.Cut(request, " ")
	for _, http2 := range []bool{false, true} {
		r := must(http.NewRequest(method, url, strings.NewReader(body)))
		for pair := range slices.Chunk(headers, 2) {
			r.Header[pair[0]] = append(r.Header[pair[0]], pair[1])
		}
		if r.Header["Content-Type"] == nil {
			r.Header.Set("Content-Type", "application/json")
		}
		client := l.trusting(l.cfg.CA, http2)
		response, err := client.Do(r)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%s %s", response.Status, must(io.ReadAll(response.Body)))
			_ = response.Body.Close()
		}
		client.CloseIdleConnections()
		seen := l.take()
		if !strings.Contains(got, want) || (seen != "") != (want == passed) || seen != "" && !strings.HasSuffix(seen, " "+body) {
			l.t.Errorf("%s %.200q %q: got %.300q, want %q; the server saw %.200q", request, body, headers, got, want, seen)
		}
	}
}

func zipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return b.String()
}

func packets(lines ...string) (text string) {
	for _, line := range lines {
		text += fmt.Sprintf("%04x%s", len(line)+4, line)
	}
	return text + "0000"
}

// update is the command that moves a branch.
func update(branch string) string {
	return strings.Repeat("1", 40) + " " + strings.Repeat("2", 40) + " refs/heads/" + branch
}

func TestNoSpellingOfAPushGetsPast(t *testing.T) {
	l := newRulesLab(t, nil, "", "egress.allow=ok.test,github.com,GET a.ok.test,POST a.ok.test,git,git:22", "git.push=ok.test/app:agent/*,git.corp.test/app:agent/*")
	const app, reports = "POST https://ok.test/app.git/git-receive-pack", "\x00report-status"
	good, bad := packets(update("agent/a")+reports)+"PACK", packets(update("main")+reports)+"PACK"
	l.send(app, good, passed)
	l.send(app, zipped(good), passed, "Content-Encoding", "gzip")
	l.send(app, packets(update("agent/a")+reports+" push-options")+packets("ci.skip"), passed)
	l.wantEvent("allow push POST ok.test:443/app.git/git-receive-pack (push refs/heads/agent/a)")

	for _, url := range []string{
		"https://ok.test/app.git/git-receive-pack", "http://ok.test/app/git-receive-pack", "https://OK.test./app/git-receive-%70ack/?a=b",
		"https://github.com/app/git-receive-pack", "https://a.ok.test/app/git-receive-pack",
	} {
		l.send("POST "+url, bad, "ng refs/heads/main agentbox: no rule allows a push to refs/heads/main; to allow it, add io.agentbox.git.push=")
	}
	l.send("POST https://git.corp.test/app/git-receive-pack", bad, "ng refs/heads/main")
	l.send("POST https://a.ok.test/app/Git-Receive-Pack.git", good, "which repository")
	l.send("POST https://ok.test/app/git-receive-pack/../../other/git-receive-pack", good, "which repository")
	l.send(app, zipped(bad), "ng refs/heads/main", "Content-Encoding", "GZIP")
	l.send(app, good, "Content-Encoding is unknown", "Content-Encoding", "br")
	l.send(app, zipped(good), "Content-Encoding is unknown", "Content-Encoding", "gzip", "Content-Encoding", "gzip")
	l.send("GET https://ok.test/app/git-receive-pack", bad, "overrides", "X-Http-Method-Override", "POST")
	l.send("POST https://ok.test/app/git-upload-pack", bad, "overrides", "X-Original-Url", "/app/git-receive-pack")
	l.send(app, packets(update("agent/a")+reports, update("main")), "ng refs/heads/agent/a agentbox: something else in the same request")
	l.send(app, packets(update("main")), "403 Forbidden agentbox denied")
	l.send(app, packets(update("agent/a")+reports+" push-options")+packets("merge_request.auto_merge"), "push option")
	l.send(app, packets(update("agent/a")+reports, update("agent/b")+"\x00push-options")+packets("merge_request.auto_merge"), "only its first command")
	l.send(app, packets("push-cert"+reports, "certificate version 0.1\n", "\n", update("agent/a")+"\n", "push-cert-end\n"), "without --signed")
	l.send(app, "0000"+bad, "no commands")
	l.send("PUT https://ok.test/app.git/refs/heads/main", "1", "allows only reads")
	l.send("PUT https://git.corp.test/app.git/refs/heads/main", "1", "403")
	expect(t, l.trusting(l.cfg.CA, false), "GET https://ok.test/", "what follows an upgrade", "Connection", "Upgrade", "Upgrade", "websocket")

	l.setZone("git.corp.test.", "A "+otherIP)
	ssh := l.serve(otherIP+":22", answerAtEOF)
	l.wantRefused("git.corp.test:22")
	if l.wantEvent("deny connect git.corp.test:22", "closed while git.push is set"); ssh.Load() != 0 {
		t.Error("SSH was reached by the name without its search domain")
	}

	l.SetPolicy(must(l.Policy().Apply(policy.Change{Action: policy.ActionAllowPush, Rules: "ok.test/app:main"})))
	l.send(app, bad, passed)
}

func TestGraphQLIsJudgedByItsMutations(t *testing.T) {
	l := newRulesLab(t, nil, "", "egress.allow=@github-pr")
	const api, merge = "POST https://api.github.com/graphql", "no rule allows the mutation mergePullRequest"
	for query, want := range map[string]string{
		`{ viewer { mergePullRequest } } # mutation { mergePullRequest }`:                      passed,
		`mutation { mergePullRequest: addComment(body: "} mergePullRequest {") { id } }`:       passed,
		`mutation { addComment: mergePullRequest { id } }`:                                     merge,
		`mutation { addComment { id } ... on Mutation { mergePullRequest { id } } }`:           merge,
		`mutation { ...a } fragment a on M { ...a ...b } fragment b on M { mergePullRequest }`: merge,
		`query A { a } mutation B { mergePullRequest @skip(if: true) }`:                        merge,
		"{ a } #\rmutation { mergePullRequest }":                                               "servers differ",
		`subscription { a }`:                                                                   "subscription",
	} {
		l.send(api, fmt.Sprintf(`{"query": %q, "operationName": "A"}`, query), want)
	}
	const good, bad = `{"query": "{ a }"}`, `{"query": "\u006dutation { mergePullRequest }"}`
	l.send(api, "["+good+","+good+"]", passed)
	l.send(api, "["+good+","+bad+"]", merge)
	l.send(api, zipped(bad), merge, "Content-Encoding", "gzip")
	l.send(api, `{"query": "{ a }", "Query": "mutation { mergePullRequest }"}`, "duplicate key")
	l.send(api, `{"query": "{ a }", "id": "stored"}`, "may have only")
	l.send(api+"?query=mutation", good, "URL's query")
	l.send(api, good, "Content-Type", "Content-Type", "application/x-www-form-urlencoded")
	l.send(api, good, "UTF-8", "Content-Type", "application/json; charset=utf-7")
	l.send(api, zipped(good+strings.Repeat(" ", inspect.MaxBody)), "larger than the limit of 4 MiB", "Content-Encoding", "gzip")
	l.send("GET https://api.github.com/graphql", bad, "overrides", "X-Http-Method-Override", "POST")
	expect(t, l.trusting(l.cfg.CA, false), "GET https://api.github.com/graphql", "what follows an upgrade", "Connection", "Upgrade", "Upgrade", "websocket")
	l.wantEvent("deny graphql", "(mutation mergePullRequest)", "#mutation=mergePullRequest")
	l.wantEvent("allow http POST api.github.com:443/graphql", "#query")
}

func TestAMergeRequestRunsNoQuickAction(t *testing.T) {
	l := newRulesLab(t, nil, "", "egress.allow=@gitlab-mr")
	const requests, form = "POST https://gitlab.com/api/v4/projects/acme%2Fapp/merge_requests", "application/x-www-form-urlencoded"
	l.send(requests, `{"title": "Fix /merge", "description": "See\n/usr/bin/env", "assignee_ids": [1]}`, passed)
	l.send(requests+"/1/notes", "body=done", passed, "Content-Type", form)
	l.send(requests, `{"description": "a\n\u002fME\rRGE"}`, "quick action")
	l.send(requests+"/1/notes", "body=%2Fmerge", "quick action", "Content-Type", form)
	l.send(requests+"/1/notes", zipped("body=done"), "Content-Encoding", "Content-Type", form, "Content-Encoding", "gzip")
	expect(t, l.trusting(l.cfg.CA, false), requests, "Connection header", "Content-Type", "application/json", "Connection", "content-type")
	l.send(requests+"/1/notes?body=/rebase", "", "quick action")
	l.send(requests+"/1/notes", "--a--", "send its fields as", "Content-Type", "multipart/form-data; boundary=a")
	l.send(requests+"/1/notes", "_method=DELETE", "another method", "Content-Type", form)
	l.send(requests, `{"private_token": "hunter5"}`, "a credential")
	l.send("PUT"+strings.TrimPrefix(requests, "POST")+"/1/merge", "", "403")
}

func TestNoSpellingOfAToolCallGetsPast(t *testing.T) {
	l := newRulesLab(t, nil, "", "egress.allow=ok.test", "mcp.tools=ok.test:search_*")
	const server, refused = "POST https://ok.test/mcp", "add io.agentbox.mcp.tools=ok.test:drop"
	call := func(tool string) string {
		return `{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "` + tool + `", "arguments": {"a": "hunter5"}}}`
	}
	l.send(server, "["+call("search_a")+`, {"method": "ping"}]`, passed)
	l.wantEvent("allow mcp POST ok.test:443/mcp (tool search_a)")
	l.send("POST https://ok.test/token", "grant_type=refresh_token&refresh_token=a", passed, "Content-Type", "application/x-www-form-urlencoded")
	l.send(server, call("drop"), `200 OK {"error":{"code":-32602`, "Accept", "application/json, text/event-stream")
	l.send(server, "["+call("search_a")+","+call("drop")+"]", refused)
	l.send(server, `{"METHOD": "tools\/call", "Params": {"name": "dr\u006fp"}}`, refused)
	l.send("PUT http://ok.test/other", call("drop"), refused)
	l.send(server, call("drop"), "Content-Type", "Content-Type", "text/plain")
	l.send("GET https://ok.test/mcp", call("drop"), refused)
	l.send(server, call(`search_a", "name": "drop`), "duplicate key")
	l.send(server, call(`search_a", "NAME": "drop`), "duplicate key")
	l.send(server, call("search_a")+"\n"+call("drop"), "not valid JSON")
	l.send(server, "[["+call("drop")+"]]", "where an object belongs")
	l.send(server, `{"method": "tools/call", "params": ["drop"]}`, "where an object belongs")
	l.send(server, "method=tools/call&name=drop", "Content-Type", "Content-Type", "application/x-www-form-urlencoded")
	l.send(server, call("search_a"), "header differs", "Mcp-Method", "tools/call", "Mcp-Name", "drop")
	expect(t, l.trusting(l.cfg.CA, false), "GET https://ok.test/mcp", "what follows an upgrade", "Connection", "Upgrade", "Upgrade", "websocket")
}

func TestOnlyTheSandboxsOwnCredentialsPass(t *testing.T) {
	l := newRulesLab(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Host == "ok.test" && (r.Header.Get("Cookie") != "" || len(r.Trailer) > 0) {
			t.Errorf("the server got %v and %v", r.Header, r.Trailer)
		}
		fmt.Fprint(w, "passed")
	}, "", "egress.allow=ok.test,POST a.ok.test", "setup.secrets=key", "secrets.exclusive=true")
	const api, theirs, refused = "POST https://ok.test/", "hunter5", "not the sandbox's own"
	ours := l.placeholder()
	basic := func(user, password string) string {
		r := http.Request{Header: http.Header{}}
		r.SetBasicAuth(user, password)
		return r.Header.Get("Authorization")
	}
	l.send(api+"?page_token=a&key=", "", passed, "Cookie", "session="+theirs, "X-Api-Key", "")
	for _, value := range []string{ours, "Bearer " + ours, "token " + ours, basic("x-access-token", ours), basic(ours, "")} {
		l.send(api, "", passed, "Authorization", value)
	}
	for _, value := range []string{theirs, "Bearer " + theirs, "Bearer " + ours + theirs, "Bearer " + theirs + ", Bearer " + ours, basic(theirs, ours), basic(ours, theirs), basic("a", "b")} {
		l.send(api, "", refused, "Authorization", value)
	}
	for _, header := range []string{"Authorization", "X-Api-Key", "x_api_key", "X-Goog-Api-Key", "Api-Key", "PRIVATE-TOKEN", "Job-Token", "Deploy-Token"} {
		l.send(api, "", refused, header, theirs)
		l.send(api, "", refused, "Authorization", "Bearer "+ours, header, theirs)
	}
	for _, query := range []string{"key=", "a=b;KEY=", "%24key=", "%6bey=", "key=" + ours + "&key=", "access_token=", "private_token[]=", "$httpHeaders=Authorization:"} {
		l.send(api+"?"+query+theirs, "", refused, "X-Api-Key", ours)
	}
	l.send(api, "", refused, "Sec-WebSocket-Protocol", "realtime, openai-insecure-api-key."+theirs)
	l.send("POST http://ok.test/", "", refused, "X-Api-Key", theirs)
	l.send("POST https://a.ok.test/", "", passed, "X-Api-Key", theirs)

	r := must(http.NewRequest("POST", "https://ok.test/", io.MultiReader(strings.NewReader("a"))))
	r.Trailer = http.Header{"X-Api-Key": {theirs}}
	response, err := l.trusting(l.cfg.CA, true).Do(r)
	if err != nil {
		t.Fatal(err)
	}
	if _ = response.Body.Close(); l.take() == "" {
		t.Error("a request with a trailer did not arrive")
	}
	l.SetPolicy(l.Policy().Sealed())
	l.send(api, "", refused, "X-Api-Key", theirs)
}

func TestOnlyAnUploadThatTheSandboxStartedGoesOn(t *testing.T) {
	const host, upload = "generativelanguage.googleapis.com", "https://generativelanguage.googleapis.com/upload/v1beta/files"
	l := newRulesLab(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Goog-Upload-URL", upload+"?upload_id=ours")
		fmt.Fprint(w, "passed")
	}, fmt.Sprintf("secrets.gemini.file = %q", writeTestFile(t, t.TempDir()+"/key", "hunter2")), "egress.allow=@gemini", "secrets=gemini", "secrets.exclusive=true")
	l.setZone(host+".", "A "+serverIP)
	l.send("POST "+upload+"?upload_id=ours", "source", "did not start")
	l.send("POST "+upload, "", passed, "X-Goog-Api-Key", l.placeholder())
	l.send("POST "+upload+"?upload_id=ours", "source", passed)
	l.send("POST "+upload+"?upload_id=ours&upload%5Fid=theirs", "source", "did not start")
}

// A body that the gateway kept back would never reach a server that the client waits for.
func TestAPackAndBodiesThatNoRuleReadsStream(t *testing.T) {
	l := newTLSLab(t, "", "egress.allow=ok.test", "git.push=ok.test/app:*", "secrets=key", "secrets.exclusive=true")
	arrived := make(chan struct{})
	l.serveTLS(serverIP+":443", l.public, true, func(_ http.ResponseWriter, r *http.Request) {
		for b := make([]byte, 1); ; {
			if _, err := io.ReadFull(r.Body, b); err != nil {
				return
			} else if b[0] == '!' {
				arrived <- struct{}{}
			}
		}
	})
	for path, start := range map[string]string{"git-receive-pack": packets(update("a")), "git-upload-pack": ""} {
		body, more := io.Pipe()
		go func() {
			defer more.Close()
			_, _ = io.WriteString(more, start)
			for range 3 {
				_, _ = io.WriteString(more, "!")
				<-arrived
			}
		}()
		response, err := l.trusting(l.cfg.CA, true).Post("https://ok.test/app/"+path, "", body)
		if err != nil {
			t.Fatal(err)
		}
		if _ = response.Body.Close(); response.StatusCode != http.StatusOK {
			t.Errorf("%s: %s", path, response.Status)
		}
	}
}

func writeTestFile(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}
