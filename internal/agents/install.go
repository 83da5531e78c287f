package agents

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/progress"
	"github.com/agentbox/agentbox/policy"
)

const (
	// InstallRule is all that the sandbox which installs an agent may reach.
	InstallRule    = "@npm-install"
	installTimeout = 30 * time.Minute
	// maxCached is how many archives are kept. A sandbox has its own copy, so removing one disturbs none.
	maxCached = 8
	// resultDir is where that sandbox leaves npm's prefix for the host.
	resultDir = "agentbox-installed"
)

// install runs npm in a sandbox of its own, which has no project and no key, and packs the result into the cache.
func (p *Program) install(ctx context.Context, m *manager.Manager, create func(context.Context, manager.Spec) (*manager.Sandbox, error), spec manager.Spec) (err error) {
	if left, err := m.Find(ctx, spec.Name); err == nil { // Its maker was killed.
		if err := left.Purge(ctx); err != nil {
			return err
		}
	}
	spec.User, spec.Dir = "0:0", "/"
	spec.Annotations = map[string]string{
		policy.AnnotationPrefix + "profile":       policy.NoProfile,
		policy.AnnotationPrefix + "setup.allow":   InstallRule,
		policy.AnnotationPrefix + "setup.timeout": installTimeout.String(),
		// npm makes many small writes, each of which would be a request to the host.
		policy.AnnotationPrefix + "mounts.scratch": "/" + programsDir,
	}
	// An agent's scripts pick its program for the platform, and newer npm runs none unless told to.
	spec.Env = []string{"npm_config_dangerously_allow_all_scripts=true", "npm_config_ignore_scripts=false", "npm_config_cache=/" + programsDir + "/.npm"}
	s, err := create(ctx, spec)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Purge(context.WithoutCancel(ctx))) }()

	root, err := s.OpenRoot(ctx)
	if err != nil {
		return err
	}
	hasProgram, hasNPM := onPath(root, s.Image.Env, p.name()), onPath(root, s.Image.Env, "npm")
	root.Close()
	switch {
	case hasProgram && p.Update:
		return fmt.Errorf("%s is part of the image %s, so --update cannot change it; update the image", p.name(), spec.Image)
	case hasProgram:
		p.archive = ""
		return nil
	case !hasNPM:
		return fmt.Errorf("the image %s has no %s, and no npm to install %s with; add Node.js and npm or %[2]s itself to the image, or name one that has them, as in --image %[4]s",
			spec.Image, p.name(), p.Agent.Package, policy.DefaultImage)
	}

	var output tail
	end := progress.Show(p.Progress, fmt.Sprintf("Installing %s, once for this image", p.Agent.Package), output.lastLine)
	if err = p.runNPM(ctx, s, &output); err == nil {
		err = p.store(ctx, s)
	}
	end(err)
	if err != nil {
		return fmt.Errorf("cannot install %s in the image %s: %w", p.Agent.Package, spec.Image, explainFullDisk(err))
	}
	return nil
}

func (p *Program) runNPM(ctx context.Context, s *manager.Sandbox, output *tail) error {
	ctx, cancel := context.WithTimeoutCause(ctx, installTimeout, fmt.Errorf("it took more than %v; put it in the image instead", installTimeout))
	defer cancel()
	var env []string
	if registry := p.Registry(ctx); registry != "" {
		env = []string{"npm_config_registry=" + registry}
	}
	run := func(fix string, args ...string) error {
		status, err := s.Run(ctx, manager.Command{Args: args, Env: env, Stdout: output, Stderr: output})
		if err == nil && status != 0 {
			err = fmt.Errorf("%s exited with %d:\n%s\n%s", path.Base(args[0]), status, output.lastLines(15), fix)
		}
		return err
	}
	if err := s.Start(ctx); err != nil {
		return err
	}
	prefix := "/" + p.prefix()
	err := run("If npm needs a mirror here, set it with `npm config set registry URL` and run `agentbox preset detect`. Or put the agent in the image",
		"npm", "install", "--global", "--prefix", prefix, "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=http", "--", p.Agent.Package)
	// npm succeeds although a platform's package, being optional, has not arrived.
	if err == nil && len(p.Agent.Check) > 0 {
		err = run("Run this again if a download was cut short. Otherwise use an image with a newer Node.js, or put the agent in the image",
			append([]string{path.Join(prefix, "bin", p.name())}, p.Agent.Check...)...)
	}
	if err != nil {
		return err
	}
	return run("Check that containerd's disk has room", "cp", "-a", prefix, "/"+resultDir)
}

// store stops the sandbox, and packs what it has installed.
func (p *Program) store(ctx context.Context, s *manager.Sandbox) error {
	if err := s.Stop(ctx, 0); err != nil {
		return err
	}
	root, err := s.OpenRoot(ctx)
	if err != nil {
		return err
	}
	defer root.Close()
	if !isProgram(root, path.Join(resultDir, "bin", p.name())) {
		return fmt.Errorf("it has no program named %s; correct command or package in [agents.%s]", p.name(), p.Agent.Name)
	}
	tree, err := root.Sub(resultDir)
	if err != nil {
		return err
	}
	defer tree.Close()
	if err := os.MkdirAll(cacheDir, 0o700); err != nil {
		return err
	}
	if err := writeArchive(p.archive, tree); err != nil {
		return err
	}
	removeOldest(cacheDir, maxCached)
	return nil
}

func writeArchive(name string, tree beneath.Dir) error {
	f, err := os.OpenFile(name+".part", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	w := bufio.NewWriterSize(f, 1<<20)
	if err := cmp.Or(pack(w, tree), w.Flush(), f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), name)
}

// removeOldest leaves a directory with its newest files. It is a cache, so an error does not matter.
func removeOldest(dir string, keep int) {
	entries, _ := os.ReadDir(dir)
	var files []os.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b os.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, file := range files[min(keep, len(files)):] {
		os.Remove(filepath.Join(dir, file.Name()))
	}
}

// tail keeps the end of a guest's output.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(b []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, b...)
	t.text = t.text[max(0, len(t.text)-4<<10):]
	return len(b), nil
}

func (t *tail) lines() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.Split(strings.TrimSpace(string(t.text)), "\n")
}

func (t *tail) lastLine() string {
	lines := t.lines()
	return lines[len(lines)-1]
}

func (t *tail) lastLines(n int) string {
	lines := t.lines()
	return escape.Lines("  " + strings.Join(lines[max(0, len(lines)-n):], "\n  "))
}
