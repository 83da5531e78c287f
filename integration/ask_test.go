package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/network/ask"
)

var askMode = annotate("egress.mode", "ask")

// waitsFor returns what `agentbox pending` lists, once that is exactly the given requests.
func (b *box) waitsFor(requests ...string) (all []ask.Pending) {
	b.t.Helper()
	within(b.t, patience, func() error {
		all = nil
		check(b.t, json.Unmarshal([]byte(agentbox("pending", "--json", b.name).ok(b.t)), &all))
		var got []string
		for _, p := range all {
			got = append(got, slices.Repeat([]string{p.Request}, p.Count)...)
		}
		if !slices.Equal(got, requests) {
			return fmt.Errorf("%q wait, want %q", got, requests)
		}
		return nil
	})
	return all
}

func (b *box) beginGet(arguments string) <-chan result {
	return begin(b.exec("curl -fsS " + arguments)...)
}

func TestARequestWaitsForAPersonAndThenGoesOn(t *testing.T) {
	t.Parallel()
	api, denied := newNames()
	unlisted, raw := newNames()
	apiSite, site := newSite(t, lab.Public, api), newSite(t, lab.Public, unlisted, raw, denied)
	inside := newSite(t, lab.Private)
	b := startTools(t, askMode, annotate("egress.ask-timeout", "10m"), allow("GET "+api), annotate("egress.deny", denied))

	// Nothing leaves while two clients wait as one, and allow releases both.
	first, second := b.beginGet("https://"+unlisted), b.beginGet("https://"+unlisted)
	b.waitsFor(unlisted+":443", unlisted+":443")
	agentbox("pending", b.name).says(t, unlisted+":443")
	b.get("https://"+api).prints(t, "hello from "+api)
	neverAsked(t, unlisted)
	untouched(t, site)
	agentbox("allow", b.name, unlisted).ok(t)
	(<-first).prints(t, "hello from "+unlisted)
	(<-second).prints(t, "hello from "+unlisted)

	// A denial and a private address fail at once.
	b.get(denied).fails(t, "Could not resolve host")
	b.get(inside.Addr.String()+":9999").fails(t, "curl: (7)")

	terminal, prompts := background(t, "agentbox", "approve", b.name)
	asked := map[string]int{}
	answer := func(request, key, curl string) result {
		t.Helper()
		outcome := b.beginGet(curl)
		b.waitsFor(request)
		asked[request]++
		within(t, patience, func() error {
			shown := readFile(t, prompts)
			if strings.Count(shown, "is waiting for "+request) < asked[request] {
				return fmt.Errorf("approve shows %s", shown)
			}
			// A key is ignored for a moment after one question has displaced another.
			if fmt.Fprint(terminal, key); agentbox("pending", "--json", b.name).ok(t) != "[]" {
				return fmt.Errorf("%q has not been taken: %s", key, shown)
			}
			return nil
		})
		return <-outcome
	}
	answer(raw+":9999", "n", raw+":9999").fails(t, "curl: (7)")
	neverAsked(t, raw)
	answer(raw+":9999", "o", raw+":9999").prints(t, "hello from "+raw+":9999")
	post := "-d x https://" + api + "/up"
	answer("POST "+api+":443/up", "o", post).prints(t, "hello from "+api)
	answer("POST "+api+":443/up", "a", post).prints(t, "hello from "+api)
	b.get(post).prints(t, "hello from "+api)

	// A request whose client has given up is not sent.
	abandoned := b.beginGet("--http1.1 -d x https://" + api + "/abandoned")
	b.waitsFor("POST " + api + ":443/abandoned")
	b.sh("kill $(pidof curl)").ok(t)
	<-abandoned
	b.waitsFor()

	// The exit does not wait for an answer.
	last := b.beginGet("http://" + raw)
	b.waitsFor(raw + ":80")
	run("nerdctl", "stop", b.name).ok(t)
	<-last
	if got, want := apiSite.Requests(), []string{api + "/", api + "/up", api + "/up", api + "/up"}; !slices.Equal(got, want) {
		t.Errorf("the API saw %q, want %q", got, want)
	}
	untouched(t, site, 80)
	untouched(t, inside)
	agentbox("log", b.name).says(t, "allow-once "+raw+":9999", "deny-once "+raw+":9999", "a person said no", "a person allowed it once", "its client gave up")
	if asks := logged(t, b.name, func(r audit.Record) bool { return r.Kind == audit.KindAsk && r.Host == unlisted }); len(asks) != 1 || asks[0].Events() != 1 {
		t.Errorf("the log has %+v", asks)
	}
}

func TestTheHostsHookIsToldAndSilenceDenies(t *testing.T) {
	t.Parallel()
	ok, no := newNames()
	newSite(t, lab.Public, ok)
	silent := newSite(t, lab.Public, no)
	told := t.TempDir() + "/told"
	hook := writeFile(t, told+".sh", fmt.Sprintf(`cat >>%s; [ "$AGENTBOX_RULE" != %s ] || agentbox approve --once "$AGENTBOX_ID" "$AGENTBOX_SANDBOX"`, told, ok))
	// With limits, it is the shim that looks up what a person has allowed.
	config := configWith(t, fmt.Sprintf("[ask]\nnotify = ['/bin/sh', %q]\n[limits]\negress = [%q, %q]", hook, ok, no))

	runOnHost(t, config, "wget -qO- "+ok+"; wget -qO- beyond.test || echo denied", askMode).prints(t, "hello from "+ok+"\ndenied")
	if got := readFile(t, told); strings.Count(got, "\n") != 1 || !strings.Contains(got, `"request":"`+ok+`:80"`) {
		t.Errorf("the hook was told %s", got)
	}
	runOnHost(t, config, "curl -sS http://"+no, askMode, annotate("egress.ask-timeout", "1s")).says(t, "nobody answered within 1s")
	neverAsked(t, no)
	untouched(t, silent)
	runOnHost(t, configWith(t, "[limits]\negress_modes = ['enforce']"), "true", askMode).fails(t, "egress.mode=ask", "limits.egress_modes")
}

func TestWaitsOutlastASealASnapshotASuspensionAndTheGuestsOwnTimeouts(t *testing.T) {
	slow(t)
	t.Parallel()
	ok, setup := newNames()
	site := newSite(t, lab.Public, ok)
	b := startTools(t, askMode, annotate("egress.ask-timeout", "10m"), annotate("setup.allow", setup))
	get := func(url string, waiting ...string) <-chan result {
		outcome := make(chan result, 1)
		go func() { outcome <- executeWithin(4*patience, nil, b.exec("curl -fsS "+url)...) }()
		b.waitsFor(waiting...)
		return outcome
	}
	web := get("https://"+ok, ok+":443")
	raw := get(ok+":9999", ok+":443", ok+":9999")
	agentbox("seal", b.name).ok(t)
	agentbox("snapshot", "save", b.name, b.name).ok(t)
	t.Cleanup(func() { agentbox("snapshot", "rm", b.name) })
	agentbox("suspend", b.name).ok(t)
	waiting := b.waitsFor(ok+":443", ok+":9999")
	untouched(t, site)
	agentbox("approve", "--once", waiting[0].ID, b.name).ok(t)
	agentbox("resume", b.name).ok(t)
	(<-web).prints(t, "hello from "+ok)

	// Linux gives up on an unanswered handshake after a little over two minutes.
	executeWithin(2*patience, nil, b.exec("sleep 140")...).ok(t)
	agentbox("approve", "--once", waiting[1].ID, b.name).ok(t)
	(<-raw).prints(t, "hello from "+ok+":9999")
}

func TestAPushWaitsForAPerson(t *testing.T) {
	t.Parallel()
	host, _ := newNames()
	backend, repo := gitServer(t)
	serveSite(t, backend, host)
	b := startClients(t, askMode, allow(host), annotate("git.push", host+"/repo:agent/*"), annotate("vm.memory", "512m"), "--user=user")
	// The pack is larger than git's buffer and the gateway's, so most of it waits in the guest.
	head := b.sh(`set -e; cd; git clone -q https://` + host + `/repo.git; cd repo; head -c 4000000 /dev/urandom >big; git add big
		git -c user.name=a -c user.email=a@b.test commit -qm one; git rev-parse HEAD`).ok(t)
	push := func(branch, answer string) result {
		t.Helper()
		before := run("git", "-C", repo, "for-each-ref").ok(t)
		outcome := begin(b.exec("cd ~/repo; git push origin HEAD:refs/heads/" + branch)...)
		waiting := b.waitsFor(fmt.Sprintf("push to %s:443/repo.git: refs/heads/%s %040d..%s", host, branch, 0, head))
		run("git", "-C", repo, "for-each-ref").prints(t, before)
		agentbox("approve", answer, waiting[0].ID, b.name).ok(t)
		return <-outcome
	}

	push("main", "--no").fails(t, "! [remote rejected]", "a person said no")
	run("git", "-C", repo, "count-objects").says(t, "0 objects")
	push("main", "--once").ok(t)
	run("git", "-C", repo, "rev-parse", "main").prints(t, head)
	push("next", "--always").ok(t)
	run("git", "-C", repo, "rev-parse", "next").prints(t, head)
	b.sh(`cd ~/repo; git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m two; git push origin HEAD:next HEAD:refs/heads/agent/x`).ok(t)
	b.sh("cd ~/repo; git push origin :next").fails(t, "! [remote rejected]", "deletion")
	agentbox("log", b.name).says(t, "allow-once push to "+host, "allow-push "+host+"/repo:next")
}
