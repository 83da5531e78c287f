//go:build k8s

package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
)

// warmPod waits until the pool has one pod that is ready and is none of the given ones, and returns it.
func warmPod(t *testing.T, not ...kubePod) (p kubePod) {
	t.Helper()
	within(t, patience, func() error {
		names := strings.Fields(run(kubectl("get", "pods", "-l", "agents.x-k8s.io/warm-pool-sandbox", "-o", "jsonpath={.items[*].metadata.name}")...).ok(t))
		if names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(not, kubePod{t, name}) }); len(names) != 1 {
			return fmt.Errorf("the pool has the new pods %q", names)
		}
		p = kubePod{t, names[0]}
		return nil
	})
	p.ready()
	run(kubectl("wait", "--for=condition=Ready", "--timeout=110s", "sandbox/"+p.name)...).ok(t)
	return p
}

// testAWarmPool runs the controller of sigs.k8s.io/agent-sandbox on the manifests in deploy/kubernetes.
func testAWarmPool(t *testing.T) {
	slow(t)
	run(kubectl("apply", "--server-side", "-f", fromMake(t, "AGENTBOX_LAB_AGENT_SANDBOX")+"/crds")...).ok(t)
	eventually(t, "condition met", kubectl("wait", "--for=condition=Established", "crd", "--all")...)
	applyManifest(t, readFile(t, "../deploy/kubernetes/claim-admission.yaml"))
	startDaemon(t, fromMake(t, "AGENTBOX_LAB_AGENT_SANDBOX")+"/agent-sandbox-controller", "--kubeconfig=/etc/kubernetes/kubeconfig",
		"--extensions", "--leader-elect=false", "--metrics-bind-address=0", "--health-probe-bind-address=0")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(run(kubectl("describe", "sandboxclaims,sandboxwarmpools,sandboxes,pods")...).stdout)
		}
		run(kubectl("delete", "sandboxclaims,sandboxwarmpools", "--all", "--cascade=foreground")...)
	})

	code, registry := newNames()
	later, _ := newNames()
	newSite(t, lab.Public, code, registry, later)
	manifest := strings.NewReplacer(`"@github"`, code, `"@npm"`, registry, "npm install typescript", "wget -qO installed "+registry, "replicas: 2", "replicas: 1").
		Replace(readFile(t, "../deploy/kubernetes/warm-pool.yaml"))
	applyManifest(t, manifest)
	warm := warmPod(t)
	const identity = "cat /proc/sys/kernel/random/boot_id"
	vm := run(warm.exec("agent", identity)...).ok(t)

	// The claim gets the VM that was waiting, set up and sealed, with the template's policy.
	claim := readFile(t, "../deploy/kubernetes/claim.yaml")
	applyManifest(t, claim)
	run(kubectl("wait", "--for=condition=Ready", "--timeout=110s", "sandboxclaim/task")...).ok(t)
	run(kubectl("get", "sandboxclaim/task", "-o", "jsonpath={.status.sandbox.name}")...).prints(t, warm.name)
	run(warm.exec("agent", identity+"; cat installed; wget -qO- "+code)...).prints(t, vm+"\nhello from "+registry+"\nhello from "+code)
	run(warm.exec("agent", "uname -r")...).says(t, "-agentbox")
	for _, denied := range []string{registry, later} {
		run(warm.exec("agent", "wget -qO- "+denied)...).fails(t, "bad address")
	}
	greedy := strings.Replace(claim, "name: task", "name: greedy", 1) + "  additionalPodMetadata: {annotations: {io.agentbox.egress.allow-private: '**'}}\n"
	execute(strings.NewReader(greedy), kubectl("create", "-f", "-")...).fails(t, "a claim cannot set agentbox's policy")

	// A new revision replaces what waits, and leaves what has been claimed.
	stale := warmPod(t, warm)
	applyManifest(t, strings.NewReplacer("allow: "+code, "allow: "+later, `value: "1"`, `value: "2"`).Replace(manifest))
	fresh := warmPod(t, warm, stale)
	run(fresh.exec("agent", "wget -qO- "+later+"; wget -qO- "+code)...).fails(t, "hello from "+later, "bad address")
	run(warm.exec("agent", identity+"; wget -qO- "+code)...).prints(t, vm+"\nhello from "+code)

	// The claim's own time limit ends its sandbox.
	run(kubectl("patch", "sandboxclaim/task", "--type=merge", "-p", fmt.Sprintf(`{"spec": {"lifecycle": {"shutdownTime": %q}}}`, time.Now().Add(2*time.Second).UTC().Format(time.RFC3339)))...).ok(t)
	run(kubectl("wait", "--for=delete", "--timeout=110s", "pod/"+warm.name)...).ok(t)
	within(t, patience, func() error {
		if state := listed(t, warm.name).State; state != "stopped" {
			return fmt.Errorf("the claim has expired, and its sandbox is %s", state)
		}
		return nil
	})

	// This is why the template seals at once and has no ttl: time runs in the pool too.
	limits := "io.agentbox.ingress: none\n        io.agentbox.setup.timeout: 1s\n        io.agentbox.ttl: 20s"
	applyManifest(t, strings.NewReplacer("io.agentbox.ingress: none", limits, "wget -qO installed "+registry+" && /.agentbox/seal", "true", `value: "1"`, `value: "3"`).Replace(manifest))
	// The kubelet starts such a pod again, under the same name but with a new log.
	eventually(t, `"action":"seal"`, "sh", "-c", `grep -lF 'its ttl of 20s has passed' /var/log/agentbox/* | xargs -r cat`)
}
