package vmm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/agentbox/agentbox/internal/host/jail"
)

// One saved VM is to serve every container.
func TestTheKernelCommandLineIsTheSameForEveryVM(t *testing.T) {
	for _, accelerator := range []Accelerator{KVM, Emulation} {
		commandLine := func(c Config) string {
			c.Accelerator = accelerator
			args := qemuArgs(c, false)
			return args[slices.Index(args, "-append")+1]
		}
		one := commandLine(Config{Tree: "/a", CPUs: 1, Memory: 1 << 28, Disk: 1 << 26, MTU: 1500})
		if other := commandLine(Config{Tree: "/b", CPUs: 8, Memory: 1 << 33, Disk: 1 << 35, MTU: 9000, MAC: []byte{2, 0, 0, 0, 0, 1}}); one != other {
			t.Errorf("%q differs from %q", one, other)
		}
	}
}

// A snapshot is resumed by the QEMU that saved it, with the arguments of today's shim.
func TestTheMachineIsTheOneThatSnapshotsHave(t *testing.T) {
	for file, pci := range map[string]bool{"machine.golden": false, "machine-pci.golden": true} {
		var got strings.Builder
		for _, accelerator := range []Accelerator{KVM, Emulation} {
			args := machineArgs(Config{Accelerator: accelerator, PCI: pci, CPUs: 2, Memory: 1 << 30, MTU: 65520, MAC: []byte{2, 0, 0, 0, 0, 1}})
			fmt.Fprintln(&got, strings.ReplaceAll(strings.Join(args, " "), " -", "\n\t-"))
		}
		if want, err := os.ReadFile("testdata/" + file); got.String() != string(want) {
			t.Errorf("old snapshots need the machine of %s, so a new one needs a new version of theirs (%v):\n%s", file, err, &got)
		}
	}
}

func TestTheConsoleIsBoundedAndSafeToPrint(t *testing.T) {
	var console tail
	for i := range 100_000 {
		fmt.Fprintf(&console, "line %d\r\n", i)
	}
	fmt.Fprint(&console, "\x1b[2J\"end\"")
	lines := strings.Split(console.String(), "\n")
	if len(lines) != 30 || lines[28] != "line 99999" || lines[29] != `\x1b[2J"end"` || len(console.data) > 8<<10 {
		t.Errorf("kept %d bytes, and shows %q", len(console.data), lines)
	}
}

func TestKVMIsProbedOnce(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"kvm", "vmm/" + qemuFile, kernelFile, imageFile} {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, nil, 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	saved := kvmDevice
	kvmDevice = dir + "/kvm"
	t.Cleanup(func() { kvmDevice = saved })

	var boots atomic.Int32
	outcome := errors.New("it hung")
	probe := KVMProbe{Tree: Tree(dir), Memo: dir + "/run/memo", Boot: func() error { boots.Add(1); return outcome }}
	expect := func(when string, err error, failure string, wantBoots int32) {
		t.Helper()
		if fmt.Sprint(err) != failure || boots.Load() != wantBoots {
			t.Errorf("%s: got %v after %d boots, want %s after %d", when, err, boots.Load(), failure, wantBoots)
		}
	}
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() { expect("at once", probe.Result(), "it hung", 1) })
	}
	all.Wait()

	outcome = nil
	expect("remembered", probe.Result(), "it hung", 1)
	expect("refreshed", probe.Refresh(), "<nil>", 2)
	if err := os.Chtimes(kvmDevice, time.Unix(1, 0), time.Unix(1, 0)); err != nil {
		t.Fatal(err)
	}
	expect("after udev touched the device", probe.Result(), "<nil>", 2)
	for i, changed := range []string{kernelFile, "run/memo"} {
		if err := os.WriteFile(filepath.Join(dir, changed), []byte("new"), 0o644); err != nil {
			t.Fatal(err)
		}
		expect("after a change to "+changed, probe.Result(), "<nil>", int32(3+i))
	}

	for cause, expires := range map[error]bool{errAccelerator: false, errors.New("no space left"): true} {
		outcome = fmt.Errorf("boot: %w", cause)
		_ = probe.Refresh()
		if memo, _ := os.ReadFile(probe.Memo); strings.Contains(string(memo), "expires") != expires {
			t.Errorf("after %q the memo is %s", cause, memo)
		}
	}
}

func TestAChangeToTheShareOfADeadMachineNamesTheCause(t *testing.T) {
	q, m, cause := &qemu{}, &machine{share: &share{jail: &jail.Thread{}}}, errors.New("virtiofsd died")
	m.stopping, m.stop = context.WithCancelCause(t.Context())
	q.machine.Store(m)
	m.stop(cause)
	for _, err := range []error{q.Attach("a", os.Stdin), q.Cover("a", "b", os.Stdin), q.Detach("a")} {
		if !errors.Is(err, cause) {
			t.Errorf("got %v", err)
		}
	}
}

func TestAHelperIsNotBlamedForFollowingTheOther(t *testing.T) {
	type helper struct{ name, script string }
	for _, c := range []struct {
		first, second helper
		want          []string
	}{
		{helper{"virtiofsd", "exit 0"}, helper{"QEMU", "kill -9 $$"}, []string{"QEMU died: signal: killed"}},
		{helper{"virtiofsd", "exit 1"}, helper{"QEMU", "exit 0"}, []string{"the guest's kernel panicked or shut down"}},
		{helper{"QEMU", "exit 1"}, helper{"virtiofsd", "exit 247"}, []string{"virtiofsd died: exit status 247"}},
		{helper{"virtiofsd", "exit 0"}, helper{"QEMU", "exit 1"}, []string{"QEMU exited with status 1", "virtiofsd exited with status 0"}},
		{helper{"virtiofsd", "exit 1"}, helper{"QEMU", "exec sleep 100"}, []string{"virtiofsd exited with status 1"}},
	} {
		m := &machine{exits: make(chan error)}
		m.stopping, m.stop = context.WithCancelCause(t.Context())
		start := func(h helper) *os.Process {
			cmd := exec.Command("sh", "-c", h.script)
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			return m.supervise(h.name, cmd)
		}
		for first := start(c.first); first.Signal(syscall.Signal(0)) == nil; {
			time.Sleep(time.Millisecond)
		}
		start(c.second)
		m.workers.Wait()
		got := strings.Split(context.Cause(m.stopping).Error(), ", and ")
		slices.Sort(got)
		if !slices.Equal(got, c.want) {
			t.Errorf("after %v and %v: got %q, want %q", c.first, c.second, got, c.want)
		}
	}
}
