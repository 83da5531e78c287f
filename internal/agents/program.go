package agents

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/policy"
)

const (
	// cacheDir has an archive for each package and image. An image's npm could put anything in one, so images share none.
	cacheDir = paths.State + "/agents/v1"
	// programsDir, in a sandbox, has npm's prefix for each agent.
	programsDir = "opt/agentbox"
	// originFile, in a prefix, has a line for the package and one for when it was installed.
	originFile = ".origin"
	linksDir   = "usr/local/bin"
)

// Program puts an agent's program in a sandbox whose image lacks it. Call Fetch, and then Provide.
type Program struct {
	Agent policy.Agent
	// Registry returns the URL of the npm registry to install from, or "" for the image's own.
	Registry func(context.Context) string
	// Update installs the package again, even if it is cached.
	Update   bool
	Progress io.Writer

	// archive is the cache's file, or empty if the sandbox needs none.
	archive string
}

func (p *Program) name() string   { return p.Agent.Command[0] }
func (p *Program) prefix() string { return path.Join(programsDir, p.Agent.Name) }

// Fetch installs the package into the host's cache, unless that, the sandbox or its image has the program. The
// sandbox need not exist yet.
func (p *Program) Fetch(ctx context.Context, m *manager.Manager, spec manager.Spec) error {
	if p.Agent.Package == "" {
		return nil
	}
	// A sandbox that exists keeps its image, although the name may have gone to another.
	create, digest := m.Create, ""
	switch s, err := m.Find(ctx, spec.Name); {
	case errors.Is(err, manager.ErrNotFound):
		image, err := m.Client().ImageService().Get(m.Context(ctx), spec.Image)
		if err != nil {
			return fmt.Errorf("ask containerd for the image %s: %w", spec.Image, err)
		}
		digest = image.Target.Digest.String()
	case err != nil:
		return err
	default:
		if needs, err := p.isNeededIn(ctx, s); !needs || err != nil {
			return err
		}
		create, digest = s.CreateFresh, s.Image.Digest
	}
	key := fmt.Sprintf("%.8x", sha256.Sum256([]byte(digest+"\n"+p.Agent.Package)))
	p.archive = filepath.Join(cacheDir, p.Agent.Name+"-"+key+".tar")
	name := "agentbox-install-" + key
	unlock, err := m.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	if _, err := os.Stat(p.archive); err == nil && !p.Update {
		return nil
	}
	return p.install(ctx, m, create, manager.Spec{Name: name, Image: spec.Image, Config: spec.Config})
}

// isNeededIn reports whether a sandbox has neither the right copy of the package, nor a program of its own by that name.
func (p *Program) isNeededIn(ctx context.Context, s *manager.Sandbox) (bool, error) {
	root, err := s.OpenRoot(ctx)
	if err != nil {
		return false, err
	}
	defer root.Close()
	origin := p.origin(root)
	switch {
	case origin == "":
		return p.Update || !onPath(root, s.Image.Env, p.name()), nil
	case !p.Update && strings.HasPrefix(origin, p.Agent.Package+"\n"):
		return false, nil
	}
	running, err := s.Running(ctx)
	if running {
		err = fmt.Errorf("%s is running, so its copy of %s cannot be replaced; run `agentbox stop %[1]s` first", s.Spec.Name, p.Agent.Name)
	}
	return true, err
}

func (p *Program) origin(root beneath.Dir) string {
	text, _ := root.ReadFile(path.Join(p.prefix(), originFile), 1<<10) // Then there is no copy.
	return string(text)
}

// Provide copies the program from the cache if the sandbox needs it, and returns the name to start it by.
func (p *Program) Provide(root beneath.Dir) (string, error) {
	if p.archive != "" {
		if err := p.copyTo(root); err != nil {
			return "", fmt.Errorf("copy %s into the sandbox: %w", p.Agent.Name, explainFullDisk(err))
		}
	}
	if p.Agent.Package == "" || p.origin(root) == "" {
		return p.name(), nil
	}
	return path.Join("/", p.prefix(), "bin", p.name()), nil
}

func (p *Program) copyTo(root beneath.Dir) error {
	archive, err := os.Open(p.archive)
	if err != nil {
		return err
	}
	defer archive.Close()
	info, err := archive.Stat()
	if err != nil {
		return err
	}
	if err := errors.Join(removeAll(root, p.prefix()), makeDirs(root, p.prefix(), 0, 0)); err != nil {
		return err
	}
	tree, err := root.Sub(p.prefix())
	if err != nil {
		return err
	}
	defer tree.Close()
	// The origin comes last, so a copy that was cut short does not count.
	origin := fmt.Sprintf("%s\n%s\n", p.Agent.Package, info.ModTime().UTC().Format(time.RFC3339))
	if err = unpack(tree, bufio.NewReader(archive)); err == nil {
		err = tree.Replace(originFile, beneath.TempName(), beneath.Spec{Mode: unix.S_IFREG | 0o644, Content: strings.NewReader(origin)})
	}
	if err != nil {
		return errors.Join(err, removeAll(root, p.prefix()))
	}
	// For a shell in the sandbox. The agent is started by its full path, so it does not matter if the name is taken.
	if makeDirs(root, linksDir, 0, 0) == nil {
		_ = root.Make(path.Join(linksDir, p.name()), beneath.Spec{Mode: unix.S_IFLNK, Target: path.Join("/", p.prefix(), "bin", p.name())})
	}
	return nil
}

func removeAll(root beneath.Dir, name string) error {
	err := root.At(name, func(dir int, base string) error { return os.RemoveAll(path.Join(beneath.ProcPath(dir), base)) })
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// onPath reports whether a root file system has a program on the PATH of env.
func onPath(root beneath.Dir, env []string, program string) bool {
	search := "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, "PATH="); ok {
			search = value
		}
	}
	for _, dir := range filepath.SplitList(search) {
		if path.IsAbs(dir) && isProgram(root, path.Join(dir, program)) {
			return true
		}
	}
	return false
}

// isProgram follows links as the guest would, never out of root.
func isProgram(root beneath.Dir, name string) (found bool) {
	_ = root.At(".", func(dir int, _ string) error {
		how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
		fd, err := unix.Openat2(dir, name, &how)
		for errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) { // Any rename on the host can upset a "..".
			fd, err = unix.Openat2(dir, name, &how)
		}
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		info, err := beneath.StatFD(fd)
		found = info.IsRegular() && info.Mode&0o111 != 0
		return err
	})
	return found
}

func explainFullDisk(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return fmt.Errorf("%w; free some space under /var/lib, and run this again", err)
	}
	return err
}
