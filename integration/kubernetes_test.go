//go:build k8s

package integration

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

func TestKubernetes(t *testing.T) {
	startCRI(t)
	startCluster(t)
	installOnTheNode(t)
	t.Run("pods", func(t *testing.T) {
		for name, test := range map[string]func(*testing.T){
			"one VM": testContainersShareAPod, "volumes": testVolumesAndTheirUpdates, "probes and ports": testProbesAndPorts,
			"endings": testEndings, "policy": testPolicyAndServices, "job": testTheExampleJob, "overhead": testTheOverheadSuffices,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(t)
			})
		}
	})
	t.Run("warm pool", testAWarmPool)
	run(kubectl("delete", "pods,jobs", "--all", "--grace-period=1")...).ok(t)
	eventually(t, "[]", "agentbox", "ps", "--json")
	t.Run("failed install", testAFailedInstallStopsAdmittingPods)
}

// installOnTheNode uses deploy/kubernetes. The lab has no systemd, so the test restarts containerd when it is asked to.
func installOnTheNode(t *testing.T) {
	writeFile(t, "/usr/local/bin/systemctl", "#!/bin/sh\necho \"$*\" > /run/asked\n")
	// As on Container-Optimized OS.
	for _, dir := range []string{"/opt", "/usr/local/bin"} {
		check(t, syscall.Mount("", dir, "", syscall.MS_REMOUNT|syscall.MS_BIND|syscall.MS_RDONLY, ""))
	}
	check(t, os.MkdirAll("/var/lib/toolbox", 0o755))
	token := writeFile(t, "/etc/agentbox/token", "real")
	check(t, os.Chmod(token, 0o600))
	settings := readFile(t, "/etc/agentbox/config.toml") + fmt.Sprintf(`[secrets.api]
file = %q
hosts = "api.test"
env = "TOKEN"
kubernetes_namespaces = ["default"]
[profiles.ci]
egress.allow = "ci.test"
kubernetes_namespaces = ["default"]
[limits]`, token)
	manifest := strings.NewReplacer("[limits]", strings.ReplaceAll(settings, "\n", "\n    "), "/install-node.sh]", "/install-node.sh, --profile, ci]")
	applyManifest(t, manifest.Replace(readFile(t, "../deploy/kubernetes/installer.yaml")))
	class := readFile(t, "../deploy/kubernetes/runtimeclass.yaml")
	applyManifest(t, class+"---\n"+strings.ReplaceAll(class, ": agentbox\n", ": agentbox-ci\n"))
	run(kubectl("label", "node/lab", "agentbox=enabled")...).ok(t)
	defer func() {
		if t.Failed() {
			t.Log(run(kubectl("-n", "kube-system", "logs", "daemonset/agentbox", "-c", "install")...))
		}
	}()
	eventually(t, "restart containerd", "cat", "/run/asked")

	// The files are in place, but containerd has yet to read them.
	early := newPod(t, "", "containers:\n- name: main\n  sh: sleep 1000")
	eventually(t, "Unschedulable", early.get(".status.conditions[*].reason")...)
	restartContainerd(t)
	run(kubectl("-n", "kube-system", "rollout", "status", "daemonset/agentbox")...).ok(t)
	run(kubectl("-n", "kube-system", "logs", "daemonset/agentbox", "-c", "install")...).says(t, "Installing in /var/lib/toolbox/agentbox", "containerd has the runtime")
	eventually(t, "lab", early.get(".spec.nodeName")...)
	early.ready()
	run(kubectl("delete", "pod", early.name, "--wait=false", "--grace-period=1")...).ok(t)
}

// kubePod is a pod in the default namespace.
type kubePod struct {
	t    *testing.T
	name string
}

// newPod takes annotations and a spec in YAML. In the spec, "sh: SCRIPT" gives a container its image and command.
func newPod(t *testing.T, annotations, spec string) kubePod {
	t.Helper()
	p := kubePod{t, unique()}
	text := fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata: {name: %s, labels: {pod: %[1]s}, annotations: {%s}}\nspec:\n", p.name, annotations)
	if !strings.Contains(spec, "runtimeClassName") {
		spec += "\nruntimeClassName: agentbox"
	}
	for line := range strings.Lines(spec + "\n") {
		if indent, script, ok := strings.Cut(line, "sh: "); ok {
			quoted, _ := json.Marshal(strings.TrimSpace(script))
			line = fmt.Sprintf("%simage: tools:1\n  %[1]scommand: [sh, -c, %s]\n", indent, quoted)
		}
		text += "  " + line
	}
	applyManifest(t, text)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(run(kubectl("describe", "pod", p.name)...).stdout)
		}
		run(kubectl("delete", "pod", p.name, "--wait=false", "--grace-period=1")...)
	})
	return p
}

func (p kubePod) get(path string) []string {
	return kubectl("get", "pod", p.name, "-o", "jsonpath={"+path+"}")
}

func (p kubePod) ready() kubePod {
	p.t.Helper()
	run(kubectl("wait", "--for=condition=Ready", "--timeout=110s", "pod/"+p.name)...).ok(p.t)
	return p
}

func (p kubePod) exec(container, script string) []string {
	return kubectl("exec", p.name, "-c", container, "--", "sh", "-c", script)
}

func testContainersShareAPod(t *testing.T) {
	p := newPod(t, "", `shareProcessNamespace: true
initContainers:
- name: init
  sh: mkdir /data/sub; echo prepared > /data/sub/file
  volumeMounts: [{name: data, mountPath: /data}]
  resources: &size {limits: {cpu: 900m, memory: 256Mi}, requests: {cpu: 1m}}
- name: sidecar
  restartPolicy: Always
  sh: httpd -p 127.0.0.1:80 -h /data/sub; echo shared > /dev/shm/note; exec socat UNIX-LISTEN:/data/socket,fork EXEC:'echo joined'
  volumeMounts: [{name: data, mountPath: /data}]
  resources: *size
containers:
- name: main
  stdin: true
  sh: echo logged; while read -r line; do echo "got $line"; done
  volumeMounts: [{name: data, mountPath: /data, readOnly: true}, {name: data, mountPath: /sub, subPath: sub}]
  resources: *size
volumes: [{name: data, emptyDir: {}}]`).ready()

	eventually(t, "joined", p.exec("main", "socat -u UNIX:/data/socket -")...)
	run(p.exec("main", "cat /sub/file /dev/shm/note; wget -qO- 127.0.0.1/file; stat -fc %T /dev/shm; nproc; cat /sys/fs/cgroup/memory.max; pidof socat | wc -l")...).
		prints(t, "prepared\nshared\nprepared\ntmpfs\n2\n268435456\n1")
	run(p.exec("main", "touch /data/x")...).fails(t, "Read-only")
	const identity = "cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/ipc; hostname"
	run(p.exec("sidecar", identity)...).prints(t, run(p.exec("main", identity)...).ok(t))
	if size := agentbox("report", p.name).ok(t); !strings.Contains(size, "2 CPUs, 624Mi") {
		t.Errorf("want a VM for the two containers' limits:\n%s", size)
	}

	run(kubectl("debug", p.name, "--image=tools:1", "--profile=general", "--container=debugger", "--target=main", "--", "sh", "-c", "uname -r; pidof httpd && echo sees")...).ok(t)
	eventually(t, "sees", kubectl("logs", p.name, "-c", "debugger")...)
	term := openTerminal(t, kubectl("attach", "-i", p.name, "-c", "main")...)
	term.send("hello\n")
	term.expect("got hello")
	run(kubectl("logs", p.name, "-c", "main")...).prints(t, "logged\ngot hello")
	dir := t.TempDir()
	run(kubectl("cp", "-c", "main", writeFile(t, dir+"/in", "copied"), p.name+":/tmp/f")...).ok(t)
	run(kubectl("cp", "-c", "main", p.name+":/tmp/f", dir+"/out")...).ok(t)
	run("cat", dir+"/out").prints(t, "copied")

	run(p.exec("main", "head -c 100000000 /dev/zero > /tmp/x; head -c 50000000 /dev/zero > /dev/shm/big")...).ok(t)
	within(t, patience, func() error {
		for line := range strings.Lines(run(kubectl("get", "--raw=/api/v1/nodes/lab/proxy/metrics/resource")...).stdout) {
			var used float64
			if _, value, ok := strings.Cut(line, `container_memory_working_set_bytes{container="main",namespace="default",pod="`+p.name+`"}`); ok {
				if _, err := fmt.Sscan(value, &used); err == nil && used > 50e6 && used < 256<<20 {
					return nil
				}
				return fmt.Errorf("the kubelet says %s", line)
			}
		}
		return fmt.Errorf("the kubelet has no figure for %s", p.name)
	})
}

func testVolumesAndTheirUpdates(t *testing.T) {
	slow(t)
	set := func(a, b string) {
		applyManifest(t, fmt.Sprintf(`{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {a: %s, b: %s}}
---
{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {key: %[1]s}}`, a, b))
	}
	set("one", "two")
	p := newPod(t, "", `securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000}
containers:
- name: main
  sh: inotifywait -m -e moved_to --format %f /config | while read -r name; do echo "$name $(cat /config/a /config/b)"; done
  volumeMounts: [{name: config, mountPath: /config}, {name: key, mountPath: /key}, {name: projected, mountPath: /projected}, {name: data, mountPath: /data}]
volumes:
- {name: config, configMap: {name: settings}}
- {name: key, secret: {secretName: key, defaultMode: 0440}}
- {name: projected, projected: {sources: [{serviceAccountToken: {path: token}}, {downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}]}}
- {name: data, emptyDir: {}}`).ready()
	run(p.exec("main", "cat /config/a /key/key; cut -c1-2 /projected/token; mkdir /data/d; touch /data/d/f; stat -c %u:%g /data/d/f")...).prints(t, "oneoneey\n1000:2000")
	// A directory that only the group may write to.
	run("sh", "-c", "cd /var/lib/kubelet/pods/"+run(p.get(".metadata.uid")...).ok(t)+"/volumes/*empty-dir/data; chmod 2770 .").ok(t)
	run(p.exec("main", "touch /data/by-group")...).ok(t)

	eventually(t, "established", kubectl("logs", p.name)...)
	set("three", "four")
	run(kubectl("label", "pod", p.name, "new=label")...).ok(t)
	eventually(t, "..data threefour", kubectl("logs", p.name)...)
	eventually(t, "three", p.exec("main", "cat /key/key")...)
	eventually(t, `new="label"`, p.exec("main", "cat /projected/labels")...)
}

func testProbesAndPorts(t *testing.T) {
	slow(t)
	p := newPod(t, "", `containers:
- name: web
  sh: echo page > /tmp/index.html; httpd -p 127.0.0.1:81 -h /tmp; exec httpd -f -h /tmp
  startupProbe: {exec: {command: [cat, /tmp/index.html]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 100}
  readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 30}
- name: rpc
  sh: exec standin :9000
  startupProbe: {tcpSocket: {port: 9000}, periodSeconds: 1, failureThreshold: 100}
  readinessProbe: {grpc: {port: 9000}, periodSeconds: 2, timeoutSeconds: 30}`).ready()
	address := run(p.get(".status.podIP")...).ok(t)

	startDaemon(t, kubectl("port-forward", p.name, "8181:81")...)
	eventually(t, "page", "curl", "-sS", "127.0.0.1:8181")
	other := newPod(t, "io.agentbox.egress.allow-private: '10.88.0.0/16:*'", `containers:
- name: main
  sh: sleep 1000
  readinessProbe: {tcpSocket: {port: 82}, periodSeconds: 2}`)
	eventually(t, "connection refused", kubectl("describe", "pod", other.name)...)
	run(other.exec("main", "wget -qO- "+address+"; wget -qO- "+address+":81")...).fails(t, "page", "refused")
}

func testEndings(t *testing.T) {
	slow(t)
	p := newPod(t, "", `restartPolicy: OnFailure
terminationGracePeriodSeconds: 100
containers:
- name: crashes
  sh: test -e /data/ran && exit 0; touch /data/ran; echo farewell > /dev/termination-log; exit 3
  volumeMounts: [{name: data, mountPath: /data}]
- name: hungry
  sh: test -e /data/ate && exit 0; touch /data/ate; exec `+hog+`
  volumeMounts: [{name: data, mountPath: /data}]
  resources: {limits: {memory: 128Mi}}
- name: graceful
  sh: trap 'cat /tmp/hook; echo stopping; exit' TERM; echo up; sleep 1000 & wait
  resources: {limits: {memory: 64Mi}}
  lifecycle: {preStop: {exec: {command: [sh, -c, echo hooked > /tmp/hook]}}}
volumes: [{name: data, emptyDir: {}}]`)
	const last = `.status.containerStatuses[?(@.name=="%s")].lastState.terminated['exitCode','reason','message']`
	eventually(t, "3 Error farewell", p.get(fmt.Sprintf(last, "crashes"))...)
	eventually(t, "137 OOMKilled", p.get(fmt.Sprintf(last, "hungry"))...)
	eventually(t, "Completed Completed", p.get(".status.containerStatuses[*].state.terminated.reason")...)

	agentbox("report", p.name).says(t, "2 CPUs, 2Gi") // One container has no limit.

	logs := openTerminal(t, kubectl("logs", "-f", p.name, "-c", "graceful")...)
	logs.expect("up")
	run(kubectl("delete", "pod", p.name)...).ok(t)
	logs.expect("hooked\r\nstopping")
}

func testPolicyAndServices(t *testing.T) {
	slow(t)
	newSite(t, lab.Public, "api.test", "ci.test", "denied.test")
	const idle = "containers:\n- name: main\n  sh: echo served > /tmp/index.html; exec httpd -f -h /tmp"
	server := newPod(t, "", "runtimeClassName: agentbox-ci\n"+idle).ready()
	run(server.exec("main", "wget -qO- ci.test; wget -qO- denied.test")...).fails(t, "hello from ci.test", "bad address")
	applyManifest(t, fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.50, selector: {pod: %s}, ports: [{port: 8080, targetPort: 80}]}}", server.name))
	world.SetName("web.default.svc.cluster.local", netip.MustParseAddr("10.96.0.50"))

	client := newPod(t, "io.agentbox.secrets: api, io.agentbox.egress.allow: api.test, io.agentbox.egress.allow-private: 'web.default.svc.cluster.local:8080'", idle).ready()
	eventually(t, "served", client.exec("main", "wget -qO- web:8080")...)
	run(client.exec("main", `test -n "$TOKEN" -a "$TOKEN" != real && wget -qO- api.test`)...).prints(t, "hello from api.test")
	run(server.exec("main", "wget -qO- 10.96.0.50:8080")...).fails(t, "refused")

	eventually(t, "io.agentbox.egress.allow", kubectl("describe", "pod", newPod(t, "io.agentbox.egress.alow: x", idle).name)...)
	eventually(t, `write "io.agentbox.workspace"`, kubectl("describe", "pod", newPod(t, "agentbox.io/workspace: readonly", idle).name)...)
	labelled := unique()
	run(kubectl("run", labelled, "--image=tools:1", "--labels=io.agentbox.workspace=readonly", `--overrides={"spec": {"runtimeClassName": "agentbox"}}`)...).ok(t)
	eventually(t, "reads only annotations", kubectl("describe", "pod", labelled)...)
	hostPath := newPod(t, "", idle+"\n  volumeMounts: [{name: v, mountPath: /v, subPath: share}]\nvolumes: [{name: v, hostPath: {path: /usr}}]")
	eventually(t, "/usr/share is not in this host's limits.mount_sources", kubectl("describe", "pod", hostPath.name)...)

	others := newPod(t, "", idle+"\n  volumeMounts: [{name: v, mountPath: /v}]\nvolumes: [{name: v, hostPath: {path: /var/lib/kubelet/pods}}]")
	eventually(t, "/var/lib/kubelet/pods is not in this host's limits.mount_sources", kubectl("describe", "pod", others.name)...)

	run(kubectl("create", "namespace", "strangers")...).ok(t)
	for name, override := range map[string]string{
		"secret":  `{"metadata": {"annotations": {"io.agentbox.secrets": "api"}}, "spec": {"runtimeClassName": "agentbox"}}`,
		"profile": `{"spec": {"runtimeClassName": "agentbox-ci"}}`,
	} {
		eventually(t, "created", kubectl("-n", "strangers", "run", name, "--image=tools:1", "--overrides="+override)...)
		eventually(t, "kubernetes_namespaces", kubectl("-n", "strangers", "describe", "pod", name)...)
	}
}

func testTheOverheadSuffices(t *testing.T) {
	slow(t)
	p := newPod(t, "", `containers:
- name: main
  sh: sleep 1000
  resources: {limits: {memory: 1Gi, cpu: "1"}, requests: {cpu: 1m}}`).ready()
	run(p.exec("main", "dd if=/dev/zero of=/var/lib/docker/cached bs=1M count=1100; dd if=/dev/zero of=/dev/null bs=1000M count=1")...).ok(t)
	run(p.get(".status.containerStatuses[0].restartCount")...).prints(t, "0")
	group := "/sys/fs/cgroup/*/kubepods/burstable/pod" + run(p.get(".metadata.uid")...).ok(t)
	if usage := strings.Fields(run("sh", "-c", "grep -hE '^total_(rss|shmem) ' "+group+"/memory.stat; cat "+group+"/memory.kmem.usage_in_bytes").stdout); len(usage) == 5 {
		t.Logf("what the host cannot reclaim, beyond the limit: %.0f MiB", (number(t, usage[1])+number(t, usage[3])+number(t, usage[4]))/(1<<20)-1024)
	}
}

func testTheExampleJob(t *testing.T) {
	slow(t)
	run(kubectl("apply", "--validate=strict", "-f", "../deploy/kubernetes/job.yaml")...).ok(t)
	run(kubectl("wait", "--for=condition=Complete", "--timeout=110s", "job/agent")...).ok(t)
	run(kubectl("logs", "job/agent")...).says(t, "README", "-agentbox")
}
