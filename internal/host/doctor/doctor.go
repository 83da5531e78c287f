// Package doctor finds out whether this host can run sandboxes.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/internal/service"
	"github.com/agentbox/agentbox/policy"
	"github.com/agentbox/agentbox/vmm"
)

// Status is the outcome of a check.
type Status string

// After a Warning, sandboxes can still run.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Failed  Status = "failed"
)

// Finding is the result of one check.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Examine yields each finding as it is made. It boots no guest if an earlier check rules that out.
func Examine(configPath string) iter.Seq[Finding] {
	return func(yield func(Finding) bool) {
		e := &examination{host: launch.Host{ConfigPath: configPath}}
		canBoot := true
		for _, c := range []struct {
			name string
			run  func() Finding
			// boots is set for checks that start a VM, and vital for those that such checks depend on.
			vital, boots bool
		}{
			{"privileges", e.privileges, true, false},
			{"host kernel", e.kernel, true, false},
			{"installation", e.installation, true, false},
			{"configuration", e.configuration, true, false},
			{"shim", e.shim, false, false},
			{"containerd", e.containerd, false, false},
			{"service", e.service, false, false},
			{"accelerator", e.findAccelerator, true, true},
			{"guest", e.boot, true, true},
		} {
			if c.boots && !canBoot {
				return
			}
			finding := c.run()
			finding.Check = c.name
			canBoot = canBoot && (!c.vital || finding.Status != Failed)
			if !yield(finding) {
				return
			}
		}
	}
}

// examination is what earlier checks have learnt.
type examination struct {
	host        launch.Host
	accelerator vmm.Accelerator
}

func ok(detail string) Finding { return Finding{Status: OK, Detail: detail} }

func failed(detail any, fix string) Finding {
	return Finding{Status: Failed, Detail: fmt.Sprint(detail), Fix: fix}
}

func (e *examination) privileges() Finding {
	if os.Geteuid() != 0 {
		return failed("not running as root", "run this with sudo, or as a member of the group "+service.Group+"; agentbox needs a rootful engine")
	}
	return ok("root")
}

func (e *examination) kernel() Finding {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return failed(err, "")
	}
	release := unix.ByteSliceToString(name.Release[:])
	if !atLeast(release, 5, 12) {
		return failed("Linux "+release+" cannot make a mount read-only before it is shared", "upgrade to Linux 5.12 or later")
	}
	return ok("Linux " + release)
}

var versionNumber = regexp.MustCompile(`\d+\.\d+`)

// atLeast compares the first version number in text.
func atLeast(text string, major, minor int) bool {
	var gotMajor, gotMinor int
	_, err := fmt.Sscanf(versionNumber.FindString(text), "%d.%d", &gotMajor, &gotMinor)
	return err == nil && cmp.Or(cmp.Compare(gotMajor, major), cmp.Compare(gotMinor, minor)) >= 0
}

func (e *examination) installation() Finding {
	var err error
	if e.host.Tree, err = vmm.InstalledTree(); err == nil {
		err = e.host.Tree.Check()
	}
	if err != nil {
		return failed(err, "keep bin/ and lib/agentbox/ together, as `make install` or the package lays them out")
	}
	return ok(string(e.host.Tree))
}

func (e *examination) configFile() string { return cmp.Or(e.host.ConfigPath, policy.DefaultConfigPath) }

func (e *examination) configuration() Finding {
	var err error
	if e.host.Config, err = hostconfig.Load(e.host.ConfigPath); err != nil {
		return failed(err, "correct "+e.configFile())
	}
	if _, err := os.Stat(e.configFile()); err != nil {
		return ok("the defaults, as there is no " + e.configFile())
	}
	return ok(e.configFile())
}

func (e *examination) shim() Finding {
	own := e.host.Shim()
	ownInfo, err := os.Stat(own)
	if err != nil {
		return failed(err, "install agentbox again")
	}
	fix := fmt.Sprintf("ln -sf %s /usr/local/bin/", own)
	found, err := exec.LookPath(filepath.Base(own))
	if err != nil {
		return Finding{Status: Warning, Detail: "it is not on PATH, where containerd looks for it", Fix: fix}
	}
	if info, err := os.Stat(found); err != nil || !os.SameFile(info, ownInfo) {
		return Finding{Status: Warning, Detail: found + " comes first on PATH, and is from another installation", Fix: "remove it, then " + fix}
	}
	return ok(found)
}

func (e *examination) containerd() Finding {
	const fix = "install containerd 1.7 or later"
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	out, err := exec.CommandContext(ctx, "containerd", "--version").Output()
	// The output is the program's name, its package, and then its version.
	fields := strings.Fields(string(out))
	if err != nil || len(fields) < 3 {
		return Finding{Status: Warning, Detail: "none was found on PATH", Fix: fix + ", unless your engine brings its own"}
	}
	if !atLeast(fields[2], 1, 7) {
		return failed("version "+fields[2]+" is too old", fix)
	}
	return ok(fields[2])
}

func (e *examination) findAccelerator() Finding {
	err := e.host.KVM().Refresh()
	if err == nil {
		e.accelerator = vmm.KVM
		return ok("KVM")
	}
	const getKVM = "turn on virtualization in the firmware, or nested virtualization if this host is a VM, and load kvm_intel or kvm_amd"
	problem := "KVM cannot boot a guest (" + launch.Brief(err) + ")"
	if !e.host.Config.VM.AllowEmulation {
		return failed(problem, getKVM+"; or accept a slower and weaker sandbox with allow_emulation = true under [vm] in "+e.configFile())
	}
	e.accelerator = vmm.Emulation
	return Finding{Status: Warning, Detail: "emulating, which is slower and a weaker boundary:\n" + problem, Fix: getKVM}
}

func (e *examination) boot() Finding {
	start := time.Now()
	release, err := e.host.TryBoot(e.accelerator)
	if err != nil {
		return failed(err, "check that the host has memory and disk to spare, then install agentbox again")
	}
	return ok(fmt.Sprintf("Linux %s booted under %s in %.1f s", release, e.accelerator, time.Since(start).Seconds()))
}
