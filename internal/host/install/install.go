// Package install registers agentbox with containerd's CRI and with Docker, sets its service up, and takes all that out again.
//
// It works out every change before it makes any, and keeps all else in the files that it edits. A file
// proves nothing, so it can also ask the running engines whether they have the runtime.
package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/engine"
)

// Where the engines keep their configuration unless they are told otherwise.
const (
	DefaultContainerdConfig = "/etc/containerd/config.toml"
	DefaultDockerConfig     = "/etc/docker/daemon.json"
	DefaultLinkDir          = "/usr/local/bin"
)

// servicePath is the PATH that systemd gives to the engines.
var servicePath = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"}

// Options say what to register, and where.
type Options struct {
	// Shim is the absolute path of the shim.
	Shim string
	// ContainerdConfig and DockerConfig name the engines' files. If one is empty, the default is
	// used, but only if that engine is installed.
	ContainerdConfig, DockerConfig string
	// ContainerdAddress, if set, is the socket of the only engine to register with.
	ContainerdAddress string
	// LinkDir gets a link to the shim, if engines would not otherwise find it by name.
	LinkDir string
	// Profiles are more runtimes to register. Those of earlier runs stay.
	Profiles []engine.Runtime
	// AllowEmulationIn, if set, is agentbox's own configuration file, in which to allow emulation.
	AllowEmulationIn string
	// Program, if set, is the absolute path of the agentbox command, whose service is to be set up too.
	Program string
}

// Plan is what Install or Uninstall would do.
type Plan struct {
	Changes []Change
	// Before and After are commands to run around the changes.
	Before, After [][]string
	// Notes say what is left alone, and why.
	Notes []string
	// Engines are those that are to have the runtime.
	Engines []*Engine
	// WithoutCRI is set if a containerd has CRI disabled, and so needs only the link.
	WithoutCRI bool
}

// editor returns a file's new content, or nil for no file, and perhaps a note.
type editor func(old []byte) (updated []byte, note string, err error)

// Install plans the registration.
func Install(o Options) (*Plan, error) {
	p := &Plan{}
	var err error
	if o.AllowEmulationIn != "" {
		err = p.edit(o.AllowEmulationIn, "", allowEmulation)
	}
	readOnly := false
	for _, runtime := range withPlain(o.Profiles) {
		if linkErr := p.link(o, runtime); errors.Is(linkErr, unix.EROFS) {
			readOnly = true
		} else {
			err = errors.Join(err, linkErr)
		}
	}
	engines, findErr := p.findEngines(o)
	if o.ContainerdAddress != "" {
		engines = slices.DeleteFunc(engines, func(e *Engine) bool { return e.docker || e.withoutCRI || !sameFile(e.Address, o.ContainerdAddress) })
		if len(engines) == 0 && findErr == nil {
			findErr = fmt.Errorf("found no configuration with CRI for the containerd at %s; name its file with --containerd-config", o.ContainerdAddress)
		}
	}
	if readOnly {
		// Kubernetes needs no link, since CRI is given the shim's path.
		problem := o.LinkDir + " is read-only, so nerdctl, ctr and Docker will not find the shim; name another directory on their PATH with --link-dir"
		engines = slices.DeleteFunc(engines, func(e *Engine) bool { return e.docker })
		p.Notes = append(p.Notes, problem)
		if !slices.ContainsFunc(engines, func(e *Engine) bool { return !e.withoutCRI }) {
			err = errors.Join(err, errors.New(problem))
		}
	}
	err = errors.Join(err, findErr)
	for _, e := range engines {
		e.shim, e.runtimes = o.Shim, withPlain(o.Profiles)
		before := len(p.Changes)
		err = errors.Join(err, p.edit(e.File, e.RestartCommand, e.register))
		e.Changed = len(p.Changes) > before
		if e.withoutCRI {
			p.WithoutCRI = true
		} else {
			p.Engines = append(p.Engines, e)
		}
	}
	if o.Program != "" {
		err = errors.Join(err, p.addService(hostInit, o.Program))
	}
	return p, err
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return a == b || errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// withPlain returns the runtime that carries no profile, and then the others in order.
func withPlain(runtimes []engine.Runtime) []engine.Runtime {
	return slices.Compact(slices.Sorted(slices.Values(append([]engine.Runtime{""}, runtimes...))))
}

// ownRuntime returns the runtime that an engine's entry stands for, if that is as Install writes them.
func ownRuntime(handler string, runtimeType any) (engine.Runtime, bool) {
	runtime, ok := engine.ParseRuntime(fmt.Sprint(runtimeType))
	return runtime, ok && runtime.Handler() == handler
}

// Uninstall plans the reverse. It leaves agentbox's programs, group, configuration, state and logs.
func Uninstall(o Options) (*Plan, error) {
	p := &Plan{}
	entries, _ := os.ReadDir(o.LinkDir) // Then it has no links.
	for _, entry := range entries {
		link := filepath.Join(o.LinkDir, entry.Name())
		if _, ok := engine.ParseRuntime(link); !ok {
			continue
		}
		if target, _ := os.Readlink(link); target == o.Shim {
			p.Changes = append(p.Changes, Change{Path: link, oldLink: target})
		}
	}
	engines, err := p.findEngines(o)
	for _, e := range engines {
		err = errors.Join(err, p.edit(e.File, e.RestartCommand, e.remove))
	}
	if o.Program != "" {
		err = errors.Join(err, p.removeService(hostInit))
	}
	return p, err
}

func (p *Plan) edit(path, restart string, edit editor) error {
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	updated, note, err := edit(old)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if note != "" {
		p.Notes = append(p.Notes, path+": "+note)
	}
	if !slices.Equal(old, updated) {
		p.Changes = append(p.Changes, Change{Path: path, Restart: restart, old: old, updated: updated})
	}
	return nil
}

// link makes the shim findable by its runtime name, which is all that nerdctl, ctr and Docker send.
func (p *Plan) link(o Options, runtime engine.Runtime) error {
	shim, err := os.Stat(o.Shim)
	if err != nil {
		return fmt.Errorf("the shim is missing; install agentbox again: %w", err)
	}
	name := runtime.Program()
	link := filepath.Join(o.LinkDir, name)
	for _, dir := range append([]string{o.LinkDir}, servicePath...) {
		if found, err := os.Stat(filepath.Join(dir, name)); err == nil {
			if os.SameFile(found, shim) {
				return nil
			}
			break
		}
	}
	if err := unix.Access(o.LinkDir, unix.W_OK); errors.Is(err, unix.EROFS) {
		return err
	}
	old, err := os.Readlink(link)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s is another installation's shim, and engines would run it in place of %s; remove it", link, o.Shim)
	}
	p.Changes = append(p.Changes, Change{Path: link, oldLink: old, newLink: o.Shim})
	return nil
}

// findProgram returns a program's path, or "".
func findProgram(name string) string {
	if path, err := exec.LookPath(name); err == nil {
		return path
	}
	for _, dir := range servicePath {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path
		}
	}
	return ""
}
