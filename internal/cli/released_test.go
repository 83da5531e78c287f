package cli

import (
	"encoding"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/host/doctor"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/sandbox/live"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/review"
	"github.com/agentbox/agentbox/policy"
)

// These tests pin what has been released. If one fails, the change is at fault, and not the file: see CONTRIBUTING.md.

const releasedConfig = "testdata/v1/config.toml"

func releasedPolicy() (*policy.Config, *policy.Policy) {
	var annotations map[string]string
	must(0, json.Unmarshal(must(os.ReadFile("testdata/v1/annotations.json")), &annotations))
	cfg := must(policy.ParseConfig("config.toml", must(os.ReadFile(releasedConfig))))
	return cfg, must(policy.New(cfg, policy.Sandbox{Annotations: annotations}))
}

func TestReleasedSettingsMeanWhatTheyDid(t *testing.T) {
	cfg, p := releasedPolicy()
	refused := map[string]bool{}
	for _, setting := range []string{
		"egress.allow=other.test", "egress.allow-private=10.21.0.1:80", "egress.mode=audit", "workspace=raw", "secrets=unlisted", "profile=unlisted",
		"ingress=81", "vm.cpus=9", "vm.memory=17g", "vm.disk=65g", "ttl=3d", "ttl=2d",
	} {
		key, value, _ := strings.Cut(setting, "=")
		_, err := policy.New(cfg, policy.Sandbox{Annotations: map[string]string{policy.AnnotationPrefix + key: value}})
		refused[setting] = err != nil
	}
	for _, path := range []string{"/home/a/src/b", "/run/user/1/agent"} {
		refused["mount "+path], refused["socket "+path] = p.CheckWorkspace(path, true, false) != nil, p.CheckSocket(path) != nil
	}
	golden(t, "settings", must(json.Marshal(map[string]any{
		"policy": p.Summary(), "vm": p.VM(), "setup.timeout": p.SetupTimeout().String(), "refused": refused, "max_held": cfg.MaxHeld(),
		"[vm]": cfg.VM, "[audit]": cfg.Audit, "[mounts]": cfg.Mounts, "[secrets]": cfg.Secrets(),
		"[network]": []any{cfg.Network.Proxy.String(), cfg.Network.ExtraCA},
	})))
}

// useReleasedHost makes the commands look at a copy of what a host had stored after one run of a real sandbox,
// and returns the copy's path. That stands in the files as /HOST.
func useReleasedHost(t *testing.T) string {
	dir, dirs, store := t.TempDir(), hostDirs, snapshots
	t.Cleanup(func() { hostDirs, snapshots = dirs, store })
	hostDirs, snapshots = boxes.Dirs{Log: dir + "/log", State: dir + "/state", Run: dir}, snapshot.Store(dir+"/state/snapshots")
	must(exec.Command("sh", "-ec", `umask 022; cp -r testdata/v1/host/. "$0"; grep -rl /HOST "$0" | xargs sed -i "s#/HOST#$0#g"`, dir).Output())
	return dir
}

func TestReleasedCommandsPrintWhatTheyDid(t *testing.T) {
	dir := useReleasedHost(t)
	for name, args := range map[string]string{
		"ps": "ps -a", "log": "log agent", "report": "report agent", "diff": "diff agent", "suggest": "policy suggest --denied agent", "snapshots": "snapshot ls",
		"preset": "preset show mirror", "prune": "prune --dry-run agent", "allowed": "policy check -a egress.allow=ok.test ok.test", "denied": "policy check ok.test:22",
	} {
		t.Run(name, func(t *testing.T) {
			status, out := runCLI(strings.Fields("--config " + releasedConfig + " " + args + " --json")...)
			out = strings.ReplaceAll(strings.TrimSpace(out), dir, "/HOST")
			if name == "log" {
				out = "[" + strings.ReplaceAll(out, "\n", ",") + "]"
			}
			golden(t, "output/"+name, fmt.Appendf(nil, `{"args": %q, "status": %d, "output": %s}`, args, status, out))
		})
	}
}

func TestReleasedStateOpens(t *testing.T) {
	dir := useReleasedHost(t)
	if status, out := runCLI("apply", "--yes", "agent"); status != 0 {
		t.Error(out)
	}
	if got := string(must(exec.Command("sh", "-c", `cd "$0/work"; grep -r . | sort`, dir).Output())); got != ".envrc:new\n.vscode/tasks.json:{}\n" {
		t.Errorf("the workspace has %q", got)
	}

	cfg, base := releasedPolicy()
	state := must(filepath.Glob(dir + "/state/sandboxes/*.json"))[0]
	p := must(live.Restore(state, must(live.Owner(state)), base)).Current()
	for target, want := range map[string]policy.Verdict{"added.test": policy.Allow, "revoked.test": policy.Deny, "setup.test": policy.Deny} {
		if d := p.Decide(must(policy.ParseRequest(target))); d.Verdict != want {
			t.Errorf("%s: %v", target, d)
		}
	}

	// A snapshot's processes have these in memory.
	key, saved := must(secret.HostKey(dir+"/state")), must(snapshots.List())[0]
	if _, err := secret.RestoreCA(key, saved.CA); err != nil {
		t.Error(err)
	}
	minted := cfg.Secrets()[:1]
	golden(t, "snapshot", must(json.Marshal(map[string]any{"info": saved.Info, "placeholder": must(secret.NewVault(key, minted)).Placeholder(minted[0])})))
}

// shape describes the JSON that a type can give, fields that are often left out included.
func shape(t reflect.Type) any {
	switch kind := t.Kind(); {
	case t.Implements(reflect.TypeFor[encoding.TextMarshaler]()), kind == reflect.String, t == reflect.TypeFor[[]byte]():
		return "string"
	case kind == reflect.Bool:
		return "boolean"
	case kind == reflect.Pointer:
		return shape(t.Elem())
	case kind == reflect.Slice:
		return []any{shape(t.Elem())}
	case kind == reflect.Map:
		return map[string]any{"*": shape(t.Elem())}
	case kind != reflect.Struct:
		return "number"
	}
	fields := map[string]any{}
	for _, f := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" && name != "-" {
			fields[name] = shape(f.Type)
		}
	}
	return fields
}

func TestReleasedFieldsKeepTheirNamesAndTypes(t *testing.T) {
	shapes := map[string]any{}
	for name, v := range map[string]any{
		"ps": psRow{}, "doctor": doctor.Finding{}, "report": report.Report{}, "diff": review.Summary{}, "policy check": checkResult{}, "policy show": shownPolicy{},
		"policy suggest": report.Suggestion{}, "preset ls": policy.Preset{}, "preset detect": detected{}, "secret ls": listedSecret{}, "snapshot ls": listedSnapshot{},
		"audit record": audit.Record{}, "held workspace": held.Workspace{}, "held entry": held.Entry{}, "snapshot": snapshot.Info{},
		"control status": control.Status{}, "control progress": control.Progress{}, "control saved": control.Saved{}, "control change": policy.Change{},
	} {
		shapes[name] = shape(reflect.TypeOf(v))
	}
	golden(t, "fields", must(json.Marshal(shapes)))
}

func TestReleasedCommandsAndFlagsExist(t *testing.T) {
	var describe func([]*cli.Command, []cli.Flag) map[string]any
	describe = func(commands []*cli.Command, flags []cli.Flag) map[string]any {
		all := map[string]any{}
		for _, c := range commands {
			for _, name := range c.Names() {
				all[name] = describe(c.Subcommands, c.Flags)
			}
		}
		for _, f := range flags {
			for _, name := range f.Names() {
				all["-"+name] = map[bool]string{true: "value", false: "switch"}[f.(cli.DocGenerationFlag).TakesValue()]
			}
		}
		return all
	}
	golden(t, "commands", must(json.Marshal(describe(commands(), []cli.Flag{configFlag(), versionFlag()}))))
}

// A snapshot keeps its agent.
func TestTheReleasedProtocolOnlyGrows(t *testing.T) {
	all, file := map[string]string{}, api.File_agent_api_agent_proto
	for i := range file.Messages().Len() {
		message := file.Messages().Get(i)
		for j := range message.Fields().Len() {
			f := message.Fields().Get(j)
			kind := f.Kind().String()
			if f.Kind() == protoreflect.MessageKind {
				kind = string(f.Message().Name())
			}
			all[fmt.Sprint(message.Name(), ".", f.Name())] = fmt.Sprint(f.Number(), " ", f.Cardinality(), " ", kind)
		}
	}
	for i, methods := 0, file.Services().Get(0).Methods(); i < methods.Len(); i++ {
		m := methods.Get(i)
		all[string(m.FullName())] = fmt.Sprint(m.Input().Name(), " to ", m.Output().Name())
	}
	golden(t, "protocol", must(json.Marshal(all)))
}
