package gateway

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
)

// shell runs the host's real clients as if they were in the guest: their proxy, on loopback, connects through the
// guest's stack.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

func (l *rulesLab) newShell(t *testing.T, env ...string) *shell {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	var lookups sync.Mutex // The guest has one socket for them.
	carry := func(client net.Conn) {
		defer client.Close()
		r, err := http.ReadRequest(bufio.NewReader(client))
		if err != nil {
			return
		}
		lookups.Lock()
		server, err := l.connect(r.Host)
		lookups.Unlock()
		if err != nil {
			return
		}
		defer server.Close()
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(server, client); closeWrite(server) }()
		_, _ = io.Copy(client, server)
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go carry(client)
		}
	}()
	dir := t.TempDir()
	ca := writeTestFile(t, dir+"/ca.pem", string(l.cfg.CA.PEM()))
	writeTestFile(t, dir+"/.gitconfig", "[user]\nname = a\nemail = a@b.test\n[init]\ndefaultBranch = main")
	proxy := "http://" + listener.Addr().String()
	return &shell{t, dir, append([]string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "https_proxy=" + proxy, "http_proxy=" + proxy,
		"SSL_CERT_FILE=" + ca, "GIT_SSL_CAINFO=" + ca, "NODE_EXTRA_CA_CERTS=" + ca, "GIT_CONFIG_NOSYSTEM=1",
	}, env...)}
}

// run checks whether a script succeeds and that its output has each of want, and returns that output.
func (s *shell) run(script string, succeeds bool, want ...string) string {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), lifetime)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-ec", script)
	cmd.Dir, cmd.Env, cmd.WaitDelay = s.dir, s.env, patience
	out, err := cmd.CombinedOutput()
	if (err == nil) != succeeds {
		s.t.Errorf("%s: %v: %s", script, err, out)
	}
	for _, part := range want {
		if !bytes.Contains(out, []byte(part)) {
			s.t.Errorf("%s: want %q in %s", script, part, out)
		}
	}
	return strings.TrimSpace(string(out))
}

// clientTools returns the directory that has gh and the MCP SDK.
func clientTools(t *testing.T) string {
	dir := os.Getenv("AGENTBOX_LAB_CLIENTS")
	if dir == "" {
		t.Skip("`make test-unit` fetches the client, and runs this test")
	}
	return dir
}

func TestGitPushesOnlyToListedBranches(t *testing.T) {
	root := t.TempDir()
	backend := &cgi.Handler{
		Path: strings.TrimSpace(string(must(exec.Command("git", "--exec-path").Output()))) + "/git-http-backend",
		Env:  []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=lab"},
	}
	l := newRulesLab(t, func(w http.ResponseWriter, r *http.Request) {
		// Only the POST asks for a password, so that git's probe before a large pack matters.
		if _, password, _ := r.BasicAuth(); strings.HasSuffix(r.URL.Path, "/git-receive-pack") && password != "hunter2" {
			w.Header().Set("WWW-Authenticate", `Basic realm="lab"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	}, "", "egress.allow=ok.test", "secrets=key", "secrets.exclusive=true", "git.push=ok.test/app:agent/*,ok.test/new:agent/*")
	sh := l.newShell(t, l.cfg.Secrets.Environment([]string{"ROOT=" + root}, l.Policy().Secrets(), map[string]string{})...)
	sh.run(`git init -q seed; git -C seed commit -q --allow-empty -m one; git -C seed commit -q --allow-empty -m two
		for name in app other; do git clone -q --bare seed $ROOT/$name.git; done
		git -C $ROOT/app.git config receive.advertisePushOptions true; git -C $ROOT/app.git config receive.certNonceSeed a
		git clone -q https://ok.test/other.git; git clone -q --depth 1 git@ok.test:app.git
		cd app; head -c 3000000 /dev/urandom >large; git add large; git commit -qm large`, true)
	old, head := sh.run("git -C app rev-parse HEAD~", true), sh.run("git -C app rev-parse HEAD", true)

	refused := func(arguments string, want ...string) {
		t.Helper()
		l.take()
		sh.run("cd app; git "+arguments, false, append(want, "! [remote rejected]")...)
		if seen := l.take(); strings.Contains(seen, "refs/") {
			t.Errorf("git %s: the server saw %.300q", arguments, seen)
		}
	}
	for _, version := range []string{"HTTP/1.1", "HTTP/2"} {
		refused("-c http.version="+version+" push origin HEAD:main", "HEAD -> main (agentbox: ", "add io.agentbox.git.push=ok.test/app:main)")
	}
	refused("push https://ok.test/other.git HEAD:agent/a", "git.push=ok.test/other:agent/a)")
	refused("push origin HEAD:refs/tags/agent/a", "git.push=ok.test/app:refs/tags/agent/a)")
	refused("push origin HEAD:agent/a HEAD:main", "agent/a (agentbox: something else")
	refused("push -o merge_request.auto_merge origin HEAD:agent/a", "push option")
	sh.run("ssh-keygen -q -t ed25519 -N '' -f key", true)
	refused("-c gpg.format=ssh -c user.signingKey=$HOME/key push --signed origin HEAD:agent/a", "without --signed")

	sh.run("cd app; git push origin HEAD:agent/a; git push -f -o ci.skip origin HEAD~:agent/a; git fetch", true, "[new branch]", "forced update")
	refused("push origin :agent/a", "deletion")
	if got := sh.run(`for name in app other; do git -C $ROOT/$name.git for-each-ref --format='%(refname:short) %(objectname)'; done`, true); got != "agent/a "+old+"\nmain "+old+"\nmain "+old {
		t.Errorf("the server has %s", got)
	}
	var logged []string
	for _, e := range locked(l.lab, &l.events) {
		if op := e.Request.Operation; e.Kind == KindPush && e.Decision.Permits() {
			logged = append(logged, op.Name+" "+op.Old+" "+op.New)
		}
	}
	if got := strings.Join(logged, "\n"); !strings.Contains(got, "refs/heads/agent/a "+strings.Repeat("0", 40)+" "+head) || !strings.Contains(got, "refs/heads/agent/a "+head+" "+old) {
		t.Errorf("the events have %s", got)
	}

	sh.run(`git init -q --bare --object-format=sha256 $ROOT/new.git; git init -q --object-format=sha256 new; cd new
		git commit -q --allow-empty -m one; git push https://ok.test/new.git HEAD:agent/a`, true, "[new branch]")
}

var operationName = regexp.MustCompile(`(?:query|mutation) (\w+)`)

// mockGitHub answers gh as GitHub would for a repository with one pull request.
func mockGitHub(w http.ResponseWriter, r *http.Request) {
	const url = `"url": "https://github.com/acme/app/pull/1"`
	const pull = `{"id": "PR", "number": 1, "title": "Fix it", "state": "OPEN", "isDraft": true, "mergeStateStatus": "CLEAN", "baseRefName": "main", ` + url + `}`
	w.Header().Set("Content-Type", "application/json")
	name := operationName.FindSubmatch(must(io.ReadAll(r.Body)))
	if name == nil {
		fmt.Fprint(w, "{}")
		return
	}
	data := map[string]string{
		"RepositoryInfo":       `"repository": {"id": "R", "name": "app", "owner": {"login": "acme"}, "viewerPermission": "WRITE", "defaultBranchRef": {"name": "main"}}`,
		"PullRequestForBranch": `"repository": {"pullRequests": {"nodes": []}}`,
		"PullRequestByNumber":  `"repository": {"pullRequest": ` + pull + `}`,
		"PullRequestCreate":    `"createPullRequest": {"pullRequest": ` + pull + `}`,
		"CommentCreate":        `"addComment": {"commentEdge": {"node": {` + url + `}}}`,
	}
	fmt.Fprintf(w, `{"data": {%s}}`, data[string(name[1])])
}

func TestGHOpensAPullRequestAndCannotMergeIt(t *testing.T) {
	tools := clientTools(t)
	token := writeTestFile(t, t.TempDir()+"/token", "hunter2")
	l := newRulesLab(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "token hunter2" {
			t.Errorf("%s came without the secret", r.URL)
		}
		mockGitHub(w, r)
	}, fmt.Sprintf("secrets.github.file = %q", token), "egress.allow=@github-pr", "secrets=github", "secrets.exclusive=true", "git.push=github.com/acme/app:agent/*")
	sh := l.newShell(t, "PATH="+tools+":"+os.Getenv("PATH"), "GH_TOKEN="+l.placeholder(), "GH_REPO=acme/app", "GH_NO_UPDATE_NOTIFIER=1")
	for script, want := range map[string]string{
		"gh pr create --head agent/a --base main --title 'Fix it' --body mergePullRequest": "createPullRequest(",
		"gh pr view 1 --json title":   "pullRequest(",
		"gh pr edit 1 --body better":  "updatePullRequest(",
		"gh pr comment 1 --body done": "addComment(",
		"gh pr ready 1":               "markPullRequestReadyForReview(",
		"gh pr close 1":               "closePullRequest(",
		"gh api repos/acme/app/issues/1/comments --field body=hi": `comments {"body":"hi"}`,
	} {
		if sh.run(script, true); !strings.Contains(l.take(), want) {
			t.Errorf("%s: the server did not get %q", script, want)
		}
	}
	for script, want := range map[string]string{
		"gh pr merge 1 --squash":                                            "no rule allows the mutation mergePullRequest",
		"gh pr review 1 --approve":                                          "no rule allows the mutation addPullRequestReview",
		"echo a | gh gist create":                                           "403",
		"gh release create v1 --notes a":                                    "403",
		"gh repo edit acme/app --description a":                             "403",
		"echo a | gh repo deploy-key add -":                                 "403",
		"gh api -X PUT repos/acme/app/pulls/1/merge":                        "403",
		"gh api -X PUT repos/acme/app/contents/a -f content=YQ==":           "403",
		"gh api -X PATCH repos/acme/app/git/refs/heads/main -f sha=1":       "403",
		"gh api graphql -f query='mutation { a: createRef(input: {}) {a}}'": "no rule allows the mutation createRef",
		"GH_TOKEN=ghp_stranger gh api user":                                 "not the sandbox's own",
	} {
		sh.run(script, false, want)
		for line := range strings.Lines(strings.ReplaceAll(l.take(), "\n\n", "\n")) {
			if !strings.HasPrefix(line, "GET ") && !strings.HasPrefix(line, "HEAD ") && (!strings.Contains(line, "/graphql ") || strings.Contains(line, `"mutation`)) {
				t.Errorf("%s: the server saw %s", script, line)
			}
		}
	}
}

func TestNPMInstallsAndAuditsAndCannotPublish(t *testing.T) {
	const manifest = `{"name": "demo", "version": "1.0.0"}`
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	_ = files.WriteHeader(&tar.Header{Name: "package/package.json", Mode: 0o644, Size: int64(len(manifest))})
	_, _ = io.WriteString(files, manifest)
	_ = files.Close()
	l := newRulesLab(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{
			"/npm/demo":                              `{"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "demo", "version": "1.0.0", "dist": {"tarball": "https://ok.test/npm/demo.tgz"}}}}`,
			"/npm/demo.tgz":                          zipped(archive.String()),
			"/npm/-/npm/v1/security/advisories/bulk": `{"demo": [{"id": 1, "title": "A known flaw", "url": "https://ok.test/1", "severity": "low", "vulnerable_versions": "*"}]}`,
		}[r.URL.Path])
	}, "presets.npm.rules = 'ok.test'", "egress.allow=@npm-install")
	sh := l.newShell(t, "npm_config_update_notifier=false", "npm_config_fetch_retries=0", "npm_config_globalconfig="+os.DevNull)
	writeTestFile(t, sh.dir+"/.npmrc", "registry=https://ok.test/npm/\n//ok.test/npm/:_authToken=stranger")
	sh.run(`mkdir app; cd app; echo '{"name": "app", "version": "1.0.0"}' >package.json
		npm install demo; cat node_modules/demo/package.json; npm audit --audit-level=high`, true, manifest, "A known flaw")
	l.take()
	sh.run("cd app; npm publish", false, "403")
	sh.run("cd app; npm deprecate demo@1.0.0 gone", false, "403")
	if seen := l.take(); strings.Contains(seen, "PUT ") {
		t.Errorf("the registry saw %.300s", seen)
	}
	l.wantEvent("deny http PUT ok.test:443/npm/app")
}

func TestTheMCPSDKSeesAndCallsOnlyListedTools(t *testing.T) {
	tools, socket := clientTools(t), filepath.Join(t.TempDir(), "s")
	toServer := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "ok.test"})
	toServer.Transport = &http.Transport{DisableKeepAlives: true, Dial: func(string, string) (net.Conn, error) { return net.Dial("unix", socket) }}
	toServer.ErrorLog = log.New(io.Discard, "", 0) // Streams break when node exits.
	l := newRulesLab(t, toServer.ServeHTTP, "", "egress.allow=ok.test", "mcp.tools=ok.test:search_*")
	sh := l.newShell(t, "NODE_PATH="+tools+"/node_modules", "SOCKET="+socket)
	var got map[string]struct{ Listed, Refused, Found string }
	out := sh.run("node "+must(filepath.Abs("testdata/mcp.cjs")), true)
	if err := json.Unmarshal([]byte(out), &got); err != nil || len(got) != 3 {
		t.Fatalf("%v: %s", err, out)
	}
	for transport, result := range got {
		if result.Listed != "search_code,search_docs" || result.Found != "ran search_code" || !strings.Contains(result.Refused, "add io.agentbox.mcp.tools=ok.test:delete_all") {
			t.Errorf("%s: %+v", transport, result)
		}
	}
	if strings.Contains(l.take(), "delete_all") {
		t.Error("the server was asked for the tool")
	}
	l.wantEvent("allow mcp", "(tool search_code)")
	l.wantEvent("deny mcp", "(tool delete_all)")
}
