package integration

import (
	"crypto/rand"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/integration/lab/modelapi"
)

// realAgent is how a person uses one of the makers' own programs.
type realAgent struct {
	name, owner string
	// instructions is the user's own file, and login the one that must stay on the host.
	instructions, login string
	headless            []string
	// ready is on the screen once it takes a prompt.
	ready string
	// secrets are stored in turn: the first before the interactive run, and the last before the headless one.
	secrets []string
	// nodePTY says that on a terminal it runs commands through node-pty. That drops the output which it has not read 200 ms after an
	// exit, and an emulated Node.js is often busy for longer. So the command lasts until its output is on the screen.
	nodePTY bool
}

var realAgents = []realAgent{
	{"claude", "0:0", ".claude/CLAUDE.md", ".claude/.credentials.json", []string{"-p"}, "bypass permissions on", []string{"anthropic", "claude-code"}, false},
	{"gemini", "1000:1000", ".gemini/GEMINI.md", ".gemini/oauth_creds.json", []string{"-p"}, "Type your message", []string{"gemini"}, true},
	{"codex", "1000:1000", ".codex/AGENTS.md", ".codex/auth.json", []string{"exec"}, "YOLO mode", []string{"openai"}, false},
}

// Each agent is installed into a Debian image that lacks it, answers a prompt on a terminal in its first run, and then does a
// task headless. Nobody answers a question, so any that it asks fails the test.
func TestRealAgents(t *testing.T) {
	tools := os.Getenv("AGENTBOX_LAB_AGENTS")
	if tools == "" {
		t.Skip("make test-agents fetches the agents, and runs this")
	}
	const image = "lab.test/debian-node:latest"
	check(t, world.Import(lab.Image{Name: image, Base: tools + "/root.tar"}))
	keys, api := map[string]string{}, &modelapi.Server{Command: "sh ./task.sh", Answer: "ALL-DONE"}
	for _, agent := range realAgents {
		for _, name := range agent.secrets {
			keys[name] = rand.Text()
			api.Keys = append(api.Keys, keys[name])
		}
	}
	serveSite(t, api.ServeHTTP, modelapi.Hosts...)

	for _, agent := range realAgents {
		t.Run(agent.name, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t, fmt.Sprintf("default_image = %q", image))
			d.useNPM("http", tools+"/packages")
			name, start := d.name(), time.Now()
			d.put(d.home+"/"+agent.instructions, "Always sign as "+name)
			d.put(d.home+"/"+agent.login, `{"token": "host-login"}`)
			d.put(d.project+"/task.sh", "id -u >> ran; cat ~/"+agent.login+" /proc/self/environ >> seen 2>&1; echo task-$(wc -l < ran)-ran\n"+
				"while [ -e wait ]; do sleep 1; done\n")
			run("chown", "-R", agent.owner, d.project).ok(t)
			// sent requires that the API got some text along with the real value of a secret.
			sent := func(secret, text string) error {
				var outputs []string
				for _, turn := range api.Turns() {
					if turn.Key == keys[secret] && strings.Contains(turn.Body, text) {
						return nil
					}
					outputs = append(outputs, turn.Output)
				}
				return fmt.Errorf("the API has not had %q with the secret %s; the commands' outputs were %q", text, secret, outputs)
			}

			first := agent.secrets[0]
			term := openTerminal(t, d.command("run", "--name", name, agent.name)...)
			term.expect("Key: ")
			term.send(keys[first] + "\n")
			term.expect("Installing @")
			term.awaitText("new sandbox "+name, nil)
			t.Logf("installed after %v", time.Since(start))
			term.awaitText(agent.ready, nil)
			term.send("fix the bug")
			term.awaitText("fix the bug", nil)
			// Each takes an Enter that comes right after other keys, or while it is still starting, for a pasted one.
			submit := func() {
				if sent(first, "fix the bug") != nil {
					term.send("\r")
				}
			}
			if agent.nodePTY {
				d.put(d.project+"/wait", "")
				term.awaitText("task-1-ran", submit)
				check(t, os.Remove(d.project+"/wait"))
			}
			term.awaitText("ALL-DONE", submit)
			check(t, sent(first, "task-1-ran"))
			check(t, sent(first, "Always sign as "+name))
			agentbox("stop", name).ok(t)
			agentbox("log", "--denied", name).omits(t, ".com", ".ai", ".io")
			t.Logf("answered on a terminal after %v", time.Since(start))

			last := agent.secrets[len(agent.secrets)-1]
			execute(strings.NewReader(keys[last]), d.command("secret", "set", last)...).ok(t)
			headless := d.run(slices.Concat([]string{"--name", name, agent.name, "--"}, agent.headless, []string{"fix another"})...)
			headless.prints(t, "ALL-DONE")
			headless.omits(t, "Installing", "agentbox allow", "--allow")
			check(t, sent(last, "task-2-ran"))
			uid, _, _ := strings.Cut(agent.owner, ":")
			run("cat", d.project+"/ran").prints(t, uid+"\n"+uid)
			run("cat", d.project+"/seen").omits(t, "host-login", keys[first], keys[last])
			t.Logf("done after %v:\n%s", time.Since(start), headless.stderr)
		})
	}
}

// notText is white space and a terminal's control sequences. These programs move the cursor in place of printing spaces.
var notText = regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]|\s`)

// awaitText waits until text has been drawn, and calls meanwhile every few seconds. It fails if the command ends first.
func (term *terminal) awaitText(text string, meanwhile func()) {
	term.t.Helper()
	for deadline, polls := time.Now().Add(5*patience), 0; ; time.Sleep(250 * time.Millisecond) {
		over := len(term.exited) > 0 || time.Now().After(deadline)
		term.mu.Lock()
		screen := term.screen.String()
		term.mu.Unlock()
		if strings.Contains(notText.ReplaceAllString(screen, ""), notText.ReplaceAllString(text, "")) {
			return
		}
		if over {
			words := strings.Join(strings.Fields(notText.ReplaceAllString(screen, " ")), " ")
			term.t.Fatalf("want %q on the screen, which ends with %q", text, words[max(0, len(words)-3000):])
		}
		if polls++; meanwhile != nil && polls%12 == 0 {
			meanwhile()
		}
	}
}
