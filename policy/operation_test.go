package policy

import (
	"slices"
	"strings"
	"testing"
)

const agentBranches = "git.push=github.com/acme/app:agent/*"

func pushOf(ref string) Operation { return Operation{Kind: OpPush, Name: ref, Old: "0", New: "1"} }

// bothSides returns p, and what the gateway makes of it.
func bothSides(t testing.TB, p *Policy) []*Policy {
	t.Helper()
	data, err := p.MarshalNetwork()
	if err != nil {
		t.Fatal(err)
	}
	copied, err := UnmarshalNetwork(data)
	if err != nil {
		t.Fatal(err)
	}
	return []*Policy{p, copied}
}

// wantDecision checks that the verdict on a request with one operation, followed by its grounds, has want.
func wantDecision(t *testing.T, p *Policy, target string, op Operation, want string) {
	t.Helper()
	for _, p := range bothSides(t, p) {
		d := p.DecideOperations(request(t, target), []Operation{op})
		if got := d.Verdict.String() + ": " + d.String() + "."; !strings.Contains(got, want) {
			t.Errorf("%s, %s: got %q, want %q", target, op, got, want)
		}
	}
}

func TestPushesGoOnlyWhereTheyAreListed(t *testing.T) {
	p := mustPolicy(t, "egress.allow=github.com,git.test,git.test:8443,203.0.113.7:8080",
		agentBranches+",git.test/Team/*:refs/tags/v*,git.test:8443/a:*,http://203.0.113.7:8080/7/b.git:x")
	for _, c := range []struct{ repository, ref, want string }{
		{"github.com/acme/app", "heads/agent/a", "allow: listed in git.push (github.com/acme/app:agent/*)"},
		{"GitHub.com/ACME/%61pp.git", "heads/agent/a/b", "allow"},
		{"github.com/acme/app", "heads/main", "add io.agentbox.git.push=github.com/acme/app:main."},
		{"github.com/acme/app", "heads/Agent/a", "deny"},
		{"github.com/acme/app", "heads/agent", "deny"},
		{"github.com/acme/app", "tags/agent/a", "git.push=github.com/acme/app:refs/tags/agent/a."},
		{"github.com/acme/app", "heads/refs/heads/agent/a", "app:refs/heads/refs/heads/agent/a."},
		{"github.com/acme/app", "heads/agent/../main", "deny: git does not accept"},
		{"github.com/acme/app", "heads/$(id),x", "a push to refs/heads/$(id),x."},
		{"github.com/acme/app.wiki", "heads/agent/a", "git.push=github.com/acme/app.wiki:agent/a."},
		{"github.com/acme/app.git.git", "heads/agent/a", "git.push=github.com/acme/app.git.git:agent/a."},
		{"github.com/acme/*", "heads/agent/a", "a push to refs/heads/agent/a."},
		{"github.com/acme/app/../../other/app", "heads/agent/a", "deny"},
		{"github.com/other/app/%2e%2e/%2e%2e/acme/app", "heads/agent/a", "deny"},
		{"github.com/acme%2fapp", "heads/agent/a", "deny"},
		{"git.test/Team/a", "tags/v1", "allow"},
		{"git.test/team/a", "tags/v1", "deny"},
		{"git.test/a", "heads/main", "deny"},
		{"git.test:8443/a", "heads/main", "allow"},
		{"git.test:8443/a", "tags/v1", "git.push=git.test:8443/a:refs/tags/v1."},
		{"203.0.113.7:8080/7/b", "heads/x", "allow"},
	} {
		wantDecision(t, p, "POST "+c.repository+"/git-receive-pack", pushOf("refs/"+c.ref), c.want)
	}
	deletion := Operation{Kind: OpPush, Name: "refs/heads/agent/a", Old: "1", New: "0000"}
	wantDecision(t, p, "POST github.com/acme/app/git-receive-pack", deletion, "deny: no rule can allow the deletion of a ref.")

	r := request(t, "POST github.com/acme/app/git-receive-pack")
	ops := []Operation{pushOf("refs/heads/b"), pushOf("refs/heads/agent/a"), pushOf("refs/heads/a")}
	d := p.DecideOperations(r, ops)
	wider, err := p.Apply(Change{ActionAllowPush, d.Fix.Rule})
	if d.Permits() || err != nil || !wider.DecideOperations(r, ops).Permits() || p.DecideOperations(r, ops).Permits() {
		t.Errorf("the fix of %q does not allow all of the push: %v", d, err)
	}
	if d := p.DecideOperations(r, append(ops, deletion)); d.Fix != (Fix{}) {
		t.Errorf("a push with a deletion has a fix: %s", d)
	}
}

func TestWhichBodiesAreRead(t *testing.T) {
	for _, c := range []struct {
		annotations, target string
		want                []Body
	}{
		{"egress.allow=@github", "POST github.com/a/b/git-receive-pack", nil},
		{"egress.allow=@github,@github-pr", "POST api.github.com/graphql", nil},
		{"egress.allow=@github-pr", "POST github.com/a/b/git-receive-pack", []Body{BodyPush}},
		{"egress.allow=@github-pr", "POST github.com/a/b/git-upload-pack", nil},
		{"egress.allow=@github-pr", "POST api.github.com/%67raphql/", []Body{BodyGraphQL}},
		{"egress.allow=@github-pr", "POST api.github.com/repos/a/b/pulls", nil},
		{"egress.allow=@github egress.deny=api.github.com/graphql#mutation=merge*", "POST api.github.com/GraphQL", []Body{BodyGraphQL}},
		{"egress.allow=@gitlab-mr", "POST gitlab.com/api/v4/projects/a%2Fb/merge_requests", []Body{BodyGitLab}},
		{"egress.allow=@github git.push=none", "POST api.github.com/graphql", []Body{BodyGraphQL}},
		{"egress.allow=@github git.push=none", "POST api.github.com/%67raphql/", []Body{BodyGraphQL}},
		{"egress.allow=a.test git.push=", "POST a.test/b/GIT-receive-%70ack.json/", []Body{BodyPush}},
		{"egress.allow=a.test git.push=none", "POST a.test/b/git-receive-pack/x/..", []Body{BodyPush}},
		{"egress.allow=a.test git.push=none", "GET a.test/docs/git-receive-pack", nil},
		{"egress.allow=a.test:8080 mcp.tools=a.test:b", "PUT a.test:8080/any", []Body{BodyMCP}},
		{"egress.allow=a.test:8080 mcp.tools=a.test:443:b", "POST a.test:8080/mcp", nil},
	} {
		for _, p := range bothSides(t, mustPolicy(t, strings.Fields(c.annotations)...)) {
			if got := p.Bodies(request(t, c.target)); !slices.Equal(got, c.want) {
				t.Errorf("%s: %s: got %v, want %v", c.annotations, c.target, got, c.want)
			}
		}
	}
}

func TestAPolicyWithAWayRoundIsRefused(t *testing.T) {
	for _, rule := range []string{
		"github.com:22", "github.com:*", "github.com:9418", "github.com:1000-2000", "ssh.github.com:443", "*.github.com", "gist.github.com:22",
		"udp://github.com:443", "gitlab.com:22", "altssh.bitbucket.org", "**", "**:22", "203.0.113.0/24:22", "203.0.113.7",
		"git.test:2222", "*.test:22",
		"POST api.github.com", "api.github.com/repos/acme/**", "PUT api.github.com/repos/acme/app/contents/a", "PUT api.github.com/repos/*/*/pulls/1/MERGE",
		"POST api.github.com/graphql", "POST api.github.com/graphql#mutation=*", "POST api.github.com/graphql#mutation=updateRef",
		"POST gitlab.com/api/v4/projects/*/merge_requests/*/notes", "POST gitlab.com/**#text", "POST git.test/api/v1/**", "PUT git.test/a.git/**",
	} {
		for _, key := range []string{"egress.allow=", "egress.allow-private=", "setup.allow="} {
			_, err := New(mustConfig(t, ""), annotate(key+rule, agentBranches+",git.test/a:b"))
			if err == nil || !strings.Contains(err.Error(), "is a way round git.push") {
				t.Errorf("%s%s: %v", key, rule, err)
			}
		}
	}
	for _, annotations := range []string{
		"egress.mode=audit " + agentBranches, "egress.mode=audit mcp.tools=a.test:b", "egress.allow=** mcp.tools=a.test:b",
		"egress.allow=udp://a.test:443 mcp.tools=a.test:b", "egress.allow-private=a.test:3000,10.0.0.0/8:3000 mcp.tools=a.test:b",
		"egress.allow-private=git.test,10.0.0.0/8:22 git.push=git.test/a:b",
	} {
		_, err := New(mustConfig(t, ""), annotate(strings.Fields(annotations)...))
		wantError(t, err, "is a way round")
	}
	mustPolicy(t, agentBranches, "egress.allow=@github,@github-pr,@gitlab-mr,@bitbucket,other.test:22,203.0.113.7:5432,POST api.github.com/repos/acme/app/labels",
		"egress.allow-private=10.0.0.0/8:*,localhost:22")
	mustPolicy(t, agentBranches, "egress.allow=github.com:22", "egress.deny=github.com:22")
}

func TestLiveChangesOpenNoWayRound(t *testing.T) {
	p := mustPolicy(t, "egress.allow=@github-pr", agentBranches)
	for _, rule := range []string{"github.com:22", "**", "POST api.github.com",
		"POST api.github.com/graphql", "POST api.github.com/%67raphql/", "POST gitlab.com/api/graphql.json", "POST api.github.com/graphql#mutation=merge*"} {
		_, err := p.Apply(Change{ActionAllow, rule})
		wantError(t, err, "is a way round")
	}
	_, err := mustPolicy(t, "egress.allow=GET a.test,git.test:22").Apply(Change{ActionAllowPush, "git.test/a:b"})
	wantError(t, err, "is a way round")
	_, err = mustPolicy(t, "egress.allow=git.test").Apply(Change{ActionAllowTools, "git.test:b"})
	wantError(t, err, "CA")

	merge, graphQL := Operation{Kind: OpMutation, Name: "mergePullRequest"}, "POST api.github.com/graphql"
	rule := p.DecideOperations(request(t, graphQL), []Operation{merge}).Fix.Rule
	if p, err = p.Apply(Change{ActionAllow, rule}); err != nil {
		t.Fatal(err)
	}
	wantDecision(t, p, graphQL, merge, "allow")
	if p, err = p.Apply(Change{ActionRevoke, rule}); err != nil {
		t.Fatal(err)
	}
	wantDecision(t, p, graphQL, merge, "deny")
	wantDecision(t, p, graphQL, Operation{Kind: OpMutation, Name: "addComment"}, "allow")
}

func TestBesideGitPushAWholeHostAllowsOnlyReadsAndGit(t *testing.T) {
	p := mustPolicy(t, "egress.allow=@github,@gitlab,git.test,other.test", agentBranches+",git.test/a:b")
	expect(t, p, []string{
		"GET api.github.com/user", "POST github.com/a/b.git/git-upload-pack", "POST git.test/acme/api/git-upload-pack", "PUT other.test/a",
	}, []string{
		"PATCH api.github.com/repos/a/b/git/refs/heads/main", "POST api.github.com/gists", "PUT git.test/a/refs/heads/main", "MOVE git.test/a",
		"POST gitlab.com/api/v4/projects/1/repository/files/git-upload-pack", "POST api.github.com/repos/a/b/contents/git-upload-pack",
		"github.com:22", "udp://github.com:443",
	})
	wantDecision(t, p, "POST api.github.com/graphql", Operation{Kind: OpQuery}, "allow")
	wantDecision(t, p, "POST api.github.com/graphql", Operation{Kind: OpMutation, Name: "createRef"}, "deny")
	if warnings := strings.Join(p.Warnings(), "\n"); !strings.Contains(warnings, "add @github-pr") {
		t.Errorf("the warnings are %q", warnings)
	}
}

func TestThePresetsForPullRequests(t *testing.T) {
	const hub, lab = " api.github.com/repos/a/b/", " gitlab.com/api/v4/projects/a%2Fb%2Fc/"
	p := mustPolicy(t, "egress.allow=@github-pr,@gitlab-mr")
	expect(t, p, []string{
		"GET" + hub + "contents/a", "POST" + hub + "pulls", "PATCH" + hub + "pulls/1", "POST" + hub + "issues/1/comments",
		"GET" + lab + "merge_requests", "POST" + lab + "merge_requests", "PUT" + lab + "merge_requests/1", "POST" + lab + "merge_requests/1/notes",
		"POST gitlab.com/a/b/c.git/git-upload-pack",
	}, []string{
		"PUT" + hub + "pulls/1/merge", "PATCH" + hub + "pulls/1%2Fmerge", "PUT" + hub + "pulls/1/update-branch", "POST" + hub + "merges", "POST" + hub + "pulls/1/reviews",
		"POST" + hub + "git/refs", "PUT" + hub + "contents/pulls", "POST" + hub + "releases", "POST" + hub + "keys", "PATCH" + hub, "POST" + hub + "forks",
		"POST api.github.com/gists", "POST api.github.com/user/keys", "gist.github.com", "uploads.github.com",
		"PUT" + lab + "merge_requests/1/merge", "PUT" + lab + "merge_requests/1%2F..%2F..%2Fhooks", "POST" + lab + "merge_requests/1/approve",
		"POST" + lab + "repository/files/merge_requests", "POST" + lab + "repository/commits", "POST" + lab + "releases", "PUT" + lab,
		"POST gitlab.com/api/v4/snippets", "POST gitlab.com/api/v4/user/keys",
	})
	wantDecision(t, p, "POST api.github.com/graphql", Operation{Kind: OpMutation, Name: "createPullRequest"}, "allow")
	wantDecision(t, p, "POST api.github.com/graphql", Operation{Kind: OpMutation, Name: "mergePullRequest"}, "POST api.github.com/graphql#mutation=mergePullRequest.")
	wantDecision(t, p, "POST gitlab.com/api/graphql", Operation{Kind: OpMutation, Name: "createNote"}, "deny")
	wantDecision(t, p, "POST github.com/a/b/git-receive-pack", pushOf("refs/heads/main"), "add io.agentbox.git.push=github.com/a/b:main.")
}

func TestTheHostsLimitsBoundOperations(t *testing.T) {
	cfg := mustConfig(t, "limits.egress = '@github-pr'")
	for _, rule := range []string{"POST api.github.com/graphql", "POST api.github.com/graphql#mutation=*", "POST github.com/a/b/git-receive-pack"} {
		_, err := New(cfg, annotate("egress.allow="+rule))
		wantError(t, err, "limits.egress")
	}
	p, err := New(cfg, annotate("egress.allow=@github-pr"))
	if err != nil {
		t.Fatal(err)
	}
	wantDecision(t, p, "POST api.github.com/graphql", Operation{Kind: OpMutation, Name: "createRef"}, "beyond the host's limits.")
}

func TestInstallPresetsFollowTheirBase(t *testing.T) {
	cfg := mustConfig(t, "presets.npm = {rules = 'npm.test', mirrors = ['10.0.0.9:4873', 'mirror.test/npm/**']}\npresets.apt-install.rules = 'own.test'")
	p, err := New(cfg, annotate("egress.allow=@npm-install,@crates-install,@apt-install"))
	if err != nil {
		t.Fatal(err)
	}
	const audit = "/-/npm/v1/security/advisories/bulk"
	expect(t, p, []string{
		"GET npm.test/@a%2fb", "POST npm.test" + audit, "POST 10.0.0.9:4873/repo" + audit, "POST mirror.test/npm" + audit + " at 10.0.0.1", "HEAD index.crates.io/a", "PUT own.test/a",
	}, []string{
		"PUT npm.test/a", "DELETE npm.test/a/-rev/1", "POST npm.test/-/npm/v1/tokens", "PUT npm.test" + audit, "PUT 10.0.0.9:4873/a", "GET mirror.test/other",
		"GET npm.test/a at 10.0.0.1", "PUT index.crates.io/a",
	})
	_, err = New(cfg, annotate("egress.allow=@go-install"))
	wantError(t, err, "preset detect", "[presets.go]")
}

func TestToolsAreMatchedByName(t *testing.T) {
	p := mustPolicy(t, "egress.allow=a.test,b.test", "mcp.tools=A.test:search_*;https://a.test:fetch\r\nb.test:*")
	for name, want := range map[string]string{
		"search_code": "allow", "fetch": "allow", "Fetch": "deny", "drop": "add io.agentbox.mcp.tools=a.test:drop.",
		"search_/../drop": "deny", "search_\x00": "the tool search_%00.", "*": "the tool *.",
	} {
		wantDecision(t, p, "POST a.test/mcp", Operation{Kind: OpTool, Name: name}, want)
	}
	wantDecision(t, p, "POST b.test/mcp", Operation{Kind: OpTool, Name: "any name"}, "allow")
}

func TestBadPushesToolsAndOperations(t *testing.T) {
	for annotation, want := range map[string]string{
		"git.push=github.com/acme/app":                       "and its branches",
		"git.push=https://github.com:443/acme/app":           "and its branches",
		"git.push=github.com/:main":                          "name a repository",
		"git.push=*.test/a:b":                                "not a pattern",
		"git.push=a.test/a:":                                 "no name that git accepts",
		"git.push=ssh://a.test/a:b":                          "only HTTP",
		"git.push=https://me:hunter2@a.test/a:b":             `rule "a.test/a:b": a host cannot have a user`,
		"git.push=" + strings.Repeat("a.test/a:b,", 1001):    "the limit is 1000",
		"mcp.tools=a.test:b,c":                               "in each entry",
		"mcp.tools=a.test:8443":                              "in each entry",
		"mcp.tools=https://a.test/mcp":                       "in each entry",
		"mcp.tools=a.test/mcp:b":                             "leave the path out",
		"mcp.tools=localhost:3000:b":                         "cannot be checked",
		"mcp.tools=":                                         "empty",
		"secrets.exclusive=yes":                              "neither true nor false",
		"egress.allow=POST a.test/graphql#mutation":          "name one mutation",
		"egress.allow=POST a.test/graphql#query=a":           "takes a name",
		"egress.allow=POST a.test/graphql#subscription=name": "fragment",
	} {
		_, err := New(mustConfig(t, ""), annotate(annotation))
		wantError(t, err, want)
	}
	_, err := New(mustConfig(t, ""), Sandbox{Annotations: map[string]string{"git.push": "a.test/a:b"}})
	wantError(t, err, "io.agentbox.git.push")
}

func TestPushRule(t *testing.T) {
	for remote, want := range map[string]string{
		"https://me:hunter2@GitHub.com/Acme/App.git/": "github.com/acme/app:agent/*",
		"git@github.com:acme/app.git":                 "github.com/acme/app:agent/*",
		"github.com:/acme/app":                        "github.com/acme/app:agent/*",
		"ssh://git@ssh.github.com:443/acme/app":       "github.com/acme/app:agent/*",
		"https://git.test:8443/My%20Team/a,b":         "git.test:8443/My%20Team/a%2Cb:agent/*",
		"https://github.com/acme/*":                   "",
		"/srv/app.git":                                "",
		"../a:b":                                      "",
		"file:///srv/app.git":                         "",
	} {
		if got, err := PushRule(remote, "agent/*"); got != want || (err == nil) != (want != "") {
			t.Errorf("%s: got %q, %v", remote, got, err)
		}
	}
}

func TestProfilesKeepTheirRestrictions(t *testing.T) {
	cfg := mustConfig(t, `default_profile = "all"
secrets.key = {file = "/key", hosts = "GET a.test:8443/v1/**"}
profiles.all = {secrets.exclusive = true, git.push = "none"}`)
	_, err := New(cfg, annotate("secrets.exclusive=false"))
	wantError(t, err, "cannot undo")
	p, err := New(cfg, annotate("profile=claude", "setup.secrets=key", "egress.allow=a.test,a.test:8443,a.test:22,github.com"))
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range bothSides(t, p.Sealed()) {
		for target, want := range map[string]bool{"a.test:80": true, "a.test:443": true, "a.test:8443": true, "a.test:22": false, "github.com": true, "claude.ai": false} {
			if d := p.Decide(request(t, target)); !d.Permits() || d.Inspect != want {
				t.Errorf("%s: %+v", target, d)
			}
		}
	}
}

// FuzzGrants checks that an entry's canonical spelling, in which the gateway gets it, means the same.
func FuzzGrants(f *testing.F) {
	for _, seed := range []string{"github.com/A/b.git.git:agent/*", "git@a.test:b:refs/tags/*", "[2001:db8::1]:8443/a%25b:c", "a.test:80:search_*", "a.test/b/.git:c", "a.test/b/..git:c"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, entry string) {
		for _, parse := range []func(string) (*grant, error){parsePush, parseTool} {
			if g, err := parse(entry); err == nil {
				if again, err := parse(g.text); err != nil || *again != *g {
					t.Errorf("%q is %+v, and then %+v, %v", entry, g, again, err)
				}
			}
		}
	})
}
