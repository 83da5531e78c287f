package integration

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agentbox/agentbox/client"
	"github.com/agentbox/agentbox/integration/lab"
)

// apiService is an `agentbox serve --listen`, with a namespace of containerd's to itself.
type apiService struct {
	t                                   testing.TB
	namespace, address, config, keyFile string
	// log has what it has printed.
	log     string
	flags   []string
	process *exec.Cmd
	client.Client
}

func apiAddress() string {
	// Below the ports that the kernel hands out, so that it stays free while the service is down.
	return fmt.Sprintf("127.0.0.1:2%s", unique()[1:])
}

// newAPI returns a service that has not been started. Its template base is busybox with an account named user.
func newAPI(t testing.TB) *apiService {
	t.Helper()
	dir := t.TempDir()
	a := &apiService{t: t, namespace: unique(), address: apiAddress(), keyFile: dir + "/key", log: dir + "/log"}
	a.URL = "http://" + a.address
	a.importImage(lab.Image{Name: lab.Busybox, Files: map[string]string{
		"/etc/passwd": "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n", "/home/user/.keep": "", "/root/.keep": "",
	}})
	a.configure("")
	t.Cleanup(func() {
		a.stop(syscall.SIGTERM)
		for _, id := range a.containers() {
			run("env", "CONTAINERD_NAMESPACE="+a.namespace, "agentbox", "rm", "-f", id)
		}
		for _, name := range a.snapshots() {
			agentbox("snapshot", "rm", name)
		}
		if log, _ := os.ReadFile(a.log); t.Failed() {
			t.Logf("the service printed:\n%.4000s", log)
		}
	})
	return a
}

func (a *apiService) importImage(image lab.Image) {
	archive := filepath.Join(a.t.TempDir(), "image.tar")
	check(a.t, world.WriteImage(image, archive))
	run("ctr", "-n", a.namespace, "images", "import", archive).ok(a.t)
}

// configure takes more keys of the template base, and then more tables.
func (a *apiService) configure(more string) {
	a.config = filepath.Join(filepath.Dir(a.keyFile), "config.toml")
	writeFile(a.t, a.config+".new", readFile(a.t, "/etc/agentbox/config.toml")+fmt.Sprintf("\n[templates.base]\nimage = %q\n%s", lab.Busybox, more))
	check(a.t, os.Rename(a.config+".new", a.config))
}

func (a *apiService) command(flags ...string) []string {
	return slices.Concat([]string{"env", "CONTAINERD_NAMESPACE=" + a.namespace, "agentbox", "serve", "--config", a.config, "--key-file", a.keyFile}, flags)
}

func (a *apiService) start() *apiService {
	a.t.Helper()
	log, err := os.OpenFile(a.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	check(a.t, err)
	defer log.Close()
	before := len(readFile(a.t, a.log))
	argv := a.command(append([]string{"--listen", a.address}, a.flags...)...)
	a.process = exec.Command(argv[0], argv[1:]...)
	a.process.Stdout, a.process.Stderr = log, log
	check(a.t, a.process.Start())
	within(a.t, patience, func() error {
		if printed := readFile(a.t, a.log)[before:]; !strings.Contains(printed, "serving the API") {
			if !alive(a.process.Process.Pid) {
				a.t.Fatal("the service ended:", printed)
			}
			return errors.New(printed)
		}
		return nil
	})
	if a.Key == "" {
		a.Key = strings.TrimSpace(readFile(a.t, a.keyFile))
	}
	return a
}

func (a *apiService) stop(signal syscall.Signal) {
	if a.process == nil {
		return
	}
	check(a.t, a.process.Process.Signal(signal))
	if err := a.process.Wait(); err != nil && signal == syscall.SIGTERM {
		a.t.Error("the service ended with", err)
	}
	a.process = nil
}

func (a *apiService) containers() []string {
	return strings.Fields(run("ctr", "-n", a.namespace, "containers", "ls", "-q").ok(a.t))
}

// snapshots lists those of the host's that are of the service's sandboxes.
func (a *apiService) snapshots() (names []string) {
	files, _ := filepath.Glob(snapshotsDir + "/api.*/snapshot.json")
	for _, file := range files {
		if data, _ := os.ReadFile(file); bytes.Contains(data, []byte(`"`+a.namespace+`"`)) {
			names = append(names, filepath.Base(filepath.Dir(file)))
		}
	}
	return names
}

// isEmpty says what containerd and the store of snapshots still have of the service's.
func (a *apiService) isEmpty() error {
	ctr := func(args ...string) string {
		return run(append([]string{"ctr", "-n", a.namespace}, args...)...).ok(a.t)
	}
	left := slices.Concat(a.containers(), a.snapshots(), strings.Fields(ctr("leases", "ls", "-q")), regexp.MustCompile(`(?m)^api\S+`).FindAllString(ctr("snapshots", "ls"), -1))
	if len(left) > 0 {
		return fmt.Errorf("left behind: %q", left)
	}
	return nil
}

// runNode runs a script of testdata/api, where it finds the clients from npm.
func runNode(t testing.TB, script string, variables ...string) result {
	return runNodeText(t, readFile(t, "testdata/api/"+script), variables...)
}

func runNodeText(t testing.TB, text string, variables ...string) result {
	return executeWithin(4*patience, strings.NewReader(readFile(t, "testdata/api/prelude.mjs")+text),
		slices.Concat([]string{"env", "-C", fromMake(t, "AGENTBOX_LAB_API_CLIENTS")}, variables, []string{"node", "--input-type=module"})...)
}

func (a *apiService) variables() []string {
	return []string{"E2B_API_URL=" + a.URL, "E2B_SANDBOX_URL=" + a.URL, "E2B_VOLUME_API_URL=" + a.URL, "E2B_API_KEY=" + a.Key, "KEY_FILE=" + a.keyFile}
}

// passes runs a script against the service.
func (a *apiService) passes(script string, variables ...string) {
	a.t.Helper()
	if r := runNode(a.t, script, append(a.variables(), variables...)...); r.status != 0 {
		a.t.Fatalf("%s exited with %d:\n%s", script, r.status, r.stderr)
	}
}

// call makes a REST call with the key.
func (a *apiService) call(method, path, body string) (status int, answer string, err error) {
	r, err := http.NewRequest(method, a.URL+path, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	r.Header.Set("X-API-Key", a.Key)
	response, err := (&http.Client{Timeout: 2 * patience}).Do(r)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	return response.StatusCode, string(data), err
}

func (a *apiService) must(method, path, body string) string {
	a.t.Helper()
	status, answer, err := a.call(method, path, body)
	if err != nil || status/100 != 2 {
		a.t.Fatalf("%s %s: %d %s %v", method, path, status, answer, err)
	}
	return answer
}

// states has that of each sandbox that is listed.
func (a *apiService) states() map[string]string {
	var all []struct{ SandboxID, State string }
	check(a.t, json.Unmarshal([]byte(a.must("GET", "/v2/sandboxes", "")), &all))
	states := map[string]string{}
	for _, s := range all {
		states[s.SandboxID] = s.State
	}
	return states
}

func (a *apiService) create(o client.Options) *client.Sandbox {
	a.t.Helper()
	o.Timeout = time.Hour
	s, err := a.Create(a.t.Context(), o)
	check(a.t, err)
	return s
}

func inSandbox(t testing.TB, s *client.Sandbox, script string) result {
	t.Helper()
	r, err := s.Run(t.Context(), script)
	check(t, err)
	return result{[]string{script}, string(r.Stdout), string(r.Stderr), r.ExitCode}
}

// awaitPool returns the sandbox that is waiting in a pool of one, once that is none of those that are known.
func (a *apiService) awaitPool(known ...string) (id string) {
	a.t.Helper()
	within(a.t, patience, func() error {
		for _, id = range a.containers() {
			var info struct {
				Extensions map[string]struct{ Value []byte }
			}
			_ = json.Unmarshal([]byte(run("ctr", "-n", a.namespace, "containers", "info", id).stdout), &info) // It may have gone.
			var record struct{ Spec struct{ Notes []byte } }
			_ = json.Unmarshal(info.Extensions["agentbox.manager"].Value, &record)
			if !slices.Contains(known, id) && bytes.Contains(record.Spec.Notes, []byte(`"pooled"`)) {
				return nil
			}
		}
		return errors.New("the pool is empty")
	})
	return id
}

func TestAPICommandsAndFiles(t *testing.T) {
	t.Parallel()
	a := newAPI(t).start()
	a.passes("work.mjs")
	check(t, a.isEmpty())
}

func TestAPINetwork(t *testing.T) {
	t.Parallel()
	profile, asked := newNames()
	other, _ := newNames()
	newSite(t, lab.Public, profile, asked)
	otherSite := newSite(t, lab.Public, other)
	neighbour := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "neighbour") }))
	defer neighbour.Close()
	_, neighbourPort, _ := net.SplitHostPort(neighbour.Listener.Addr().String())

	a := newAPI(t)
	_, port, _ := net.SplitHostPort(a.address)
	secret := filepath.Join(t.TempDir(), "secret")
	check(t, os.WriteFile(secret, []byte("value"), 0o600))
	a.configure(fmt.Sprintf(`[templates.open]
image = %q
profile = "open"
[profiles.open]
egress.allow = [%q]
egress.allow-private = ["localhost:%s", "localhost:%s"]
secrets = ["mine"]
[secrets.mine]
file = %q
env = "TOKEN"
hosts = [%[2]q]
[limits]
egress = [%[2]q, %[6]q, %q, "203.0.113.0/24:*"]`, lab.Busybox, profile, port, neighbourPort, secret, asked, other))
	a.start().passes("network.mjs", "PROFILE="+profile, "ASKED="+asked, "OTHER="+other, "OTHER_ADDRESS="+otherSite.Addr.String(), "NEIGHBOUR="+neighbourPort)
}

func TestAPIPausesSnapshotsForksAndVolumes(t *testing.T) {
	t.Parallel()
	asked, _ := newNames()
	newSite(t, lab.Public, asked)
	a := newAPI(t)
	a.configure("[api]\nmax_sandboxes = 3")
	a.start().passes("saving.mjs", "ASKED="+asked)
	within(t, patience, a.isEmpty)
}

func TestAPIPausesAndDeletesByItself(t *testing.T) {
	slow(t)
	t.Parallel()
	a := newAPI(t)
	a.configure(fmt.Sprintf("[templates.sleepy]\nimage = %q\npause_after = \"3s\"\ndelete_after = \"15s\"", lab.Busybox))
	a.start().passes("idle.mjs")
	within(t, patience, a.isEmpty)
}

func TestAPIUnderAnAgentFramework(t *testing.T) {
	slow(t)
	t.Parallel()
	a := newAPI(t)
	a.importImage(lab.Image{Name: lab.Busybox, Base: fromMake(t, "AGENTBOX_LAB_DEBIAN_IMAGE") + "/root.tar"})
	a.start().passes("framework.mjs")
}

func TestAPIOutlivesItsService(t *testing.T) {
	t.Parallel()
	a := newAPI(t)
	a.configure("pool = 1")
	first := a.start().awaitPool()
	kept := a.create(client.Options{Env: map[string]string{"OWN": "variable"}})
	if kept.ID() != first {
		t.Errorf("the sandbox is %s, and not %s from the pool", kept.ID(), first)
	}
	second := a.awaitPool(first)
	if states := a.states(); len(states) != 1 {
		t.Errorf("the pool shows in the list: %v", states)
	}
	run(a.command("--listen", apiAddress())...).fails(t, "is being served already")

	// The command writes while no service is there to read.
	script := `const box = await Sandbox.connect(env.ID)
		const command = await box.commands.run('until [ -e /tmp/go ]; do sleep 0.1; done; echo done; exit 5', { background: true, timeoutMs: 0 })
		console.log(command.pid); await command.disconnect()`
	pid := a.node(script, "ID="+first)
	doomed := a.create(client.Options{})
	a.must("POST", "/sandboxes/"+doomed.ID()+"/timeout", `{"timeout": 3}`)
	a.stop(syscall.SIGKILL)
	run("ctr", "-n", a.namespace, "tasks", "exec", "--exec-id", unique(), first, "touch", "/tmp/go").ok(t)
	a.configure("")
	a.start()

	inSandbox(t, kept, "echo $OWN").prints(t, "variable")
	a.node(`const box = await Sandbox.connect(env.ID)
		await rejects((await box.commands.connect(Number(env.PID))).wait(), { exitCode: 5, stdout: 'done\n' })`, "ID="+first, "PID="+pid)
	within(t, patience, func() error {
		if all := a.containers(); !slices.Equal(all, []string{first}) {
			return fmt.Errorf("want %s alone, without %s that has timed out or a pool, but there are %q", first, second, all)
		}
		return nil
	})

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := kept.Run(ctx, "sleep 1004; true"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a command that outlasts its context gave %v", err)
	}
	inSandbox(t, kept, `while ps | grep -q "sleep 100[4]"; do sleep 0.1; done`).ok(t)
	check(t, errors.Join(kept.Close(), kept.Close()))
	if _, err := a.Connect(t.Context(), first); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("connecting to one that is closed gave %v", err)
	}
	check(t, a.isEmpty())
}

// node runs a few lines with the SDK, and returns what they print.
func (a *apiService) node(script string, variables ...string) string {
	a.t.Helper()
	return runNodeText(a.t, script, append(a.variables(), variables...)...).ok(a.t)
}

func TestAPIPausedSandboxSurvivesAReboot(t *testing.T) {
	slow(t)
	a := newAPI(t).start()
	paused, lost := a.create(client.Options{}), a.create(client.Options{})
	inSandbox(t, paused, "echo memory > /dev/shm/note").ok(t)
	a.must("POST", "/sandboxes/"+paused.ID()+"/pause", "")
	a.stop(syscall.SIGKILL)
	run("ctr", "-n", a.namespace, "tasks", "rm", "-f", lost.ID()).ok(t)
	world.KillContainerd()
	check(t, errors.Join(os.RemoveAll("/run/agentbox/manager/"+a.namespace), os.RemoveAll("/run/containerd/io.containerd.runtime.v2.task/"+a.namespace)))
	check(t, world.StartContainerd())

	a.start()
	within(t, patience, func() error {
		if states := a.states(); len(states) != 1 || states[paused.ID()] != "paused" {
			return fmt.Errorf("want only %s, paused, but the list is %v", paused.ID(), states)
		}
		return nil
	})
	for range 2 { // The second time, it is a resumed one that is paused.
		_, err := a.Connect(t.Context(), paused.ID())
		check(t, err)
		inSandbox(t, paused, "cat /dev/shm/note").prints(t, "memory")
		a.must("POST", "/sandboxes/"+paused.ID()+"/pause", "")
	}
	run("env", "CONTAINERD_NAMESPACE="+a.namespace, "agentbox", "rm", paused.ID()).ok(t)
	if _, err := a.Connect(t.Context(), paused.ID()); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("connecting to one that the command has removed gave %v", err)
	}
	within(t, patience, a.isEmpty)
}

func TestAPIExamplesOfTheGoClient(t *testing.T) {
	slow(t)
	t.Parallel()
	a := newAPI(t).start()
	executeWithin(5*patience, nil, slices.Concat([]string{"env"}, a.variables(), []string{"go", "test", "-vet=off", "-count=1", "-v", "-run=^Example", "../client", "-examples"})...).
		says(t, "PASS: Example ", "PASS: ExampleSandbox_Snapshot")
}

func TestAPINeedsTLSBeyondLoopback(t *testing.T) {
	t.Parallel()
	a := newAPI(t)
	_, port, _ := net.SplitHostPort(a.address)
	a.address = lab.NodeAddress + ":" + port
	for _, address := range []string{a.address, ":" + port} {
		run(a.command("--listen", address)...).fails(t, "beyond loopback", "--tls-cert")
	}
	run("agentbox", "serve", "--listen", "127.0.0.1:"+port).fails(t, "--key-file")

	dir := t.TempDir()
	run("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:"+lab.NodeAddress,
		"-keyout", dir+"/key", "-out", dir+"/cert").ok(t)
	a.flags, a.URL = []string{"--tls-cert", dir + "/cert", "--tls-key", dir + "/key"}, "https://"+a.address
	a.start()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(readFile(t, dir+"/cert")))
	a.HTTP = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	if _, err := a.Connect(t.Context(), "absent"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("over TLS, a call gave %v", err)
	}
	// The SDK speaks HTTP/2 here.
	a.node(`const box = await create('base'); await box.files.write('/f', 'secure'); equal(await sh(box, 'cat /f'), 'secure'); await box.kill()`, "NODE_EXTRA_CA_CERTS="+dir+"/cert")
}
