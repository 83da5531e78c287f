// Package verify checks a sandbox's work without taking its word: it runs a command on a clean checkout of that work, in a
// fresh sandbox of the same image that has no secret, and no network once the project's setup is done.
package verify

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/workspace/checkout"
	"github.com/agentbox/agentbox/policy"
)

// Job is one verification.
type Job struct {
	// Subject is the sandbox whose work is checked. It must be a project's, and may be running.
	Subject *manager.Sandbox
	Config  *policy.Config
	// Project is the host's agentbox.toml, as the user has accepted it, and never the sandbox's.
	Project policy.Project
	// Allow has more rules for the setup.
	Allow []string
	// Excludes are the user's own patterns of files to ignore.
	Excludes []byte
	// Command runs in Dir, which is relative to the checkout.
	Command []string
	Dir     string
	// Stdout gets the command's output and nothing else.
	Stdout, Stderr io.Writer
}

// Run carries the job out. Once there is a checkout there is a result, which it stores with the subject and returns, also with an error.
func (j Job) Run(ctx context.Context, m *manager.Manager) (*report.Verification, error) {
	spec, source, err := j.plan()
	if err != nil {
		return nil, err
	}
	var made checkout.Result
	h, err := run.StartFresh(ctx, m, j.Subject, spec, func(s *manager.Sandbox) (err error) {
		if made, err = writeCheckout(ctx, s, source); err != nil {
			return fmt.Errorf("check out the work of %s: %w", j.Subject.Spec.Name, err)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	v := j.describe(spec.Name, source.Start, made)
	status, err := j.check(ctx, h.Sandbox)
	switch {
	case err != nil:
		v.Result, v.Error = report.NotRun, audit.Printable(err.Error())
	case status == 0:
		v.Result, v.Status = report.Passed, &status
	default:
		v.Result, v.Status = report.Failed, &status
	}
	v.Time = time.Now()
	_, releaseErr := h.Release(ctx)
	return v, errors.Join(save(j.Subject.Box(), *v), releaseErr, h.Remove(context.WithoutCancel(ctx)))
}

// plan returns the fresh sandbox's spec, and where its files come from.
func (j Job) plan() (spec manager.Spec, source checkout.Sandbox, err error) {
	old, box := j.Subject.Spec, j.Subject.Box()
	source = checkout.Sandbox{
		Root: old.Labels[run.ProjectLabel], Start: old.Labels[run.CommitLabel], Held: box.Held, Created: j.Subject.Created, Excludes: j.Excludes,
	}
	for _, m := range old.Mounts {
		if m.Source == m.Destination && m.Source != source.Root && source.Repository == "" {
			source.Repository = m.Source
		}
	}
	status, err := box.Socket.Flush()
	if err != nil && !errors.Is(err, control.ErrNotRunning) {
		return spec, source, fmt.Errorf("bring the log of %s up to date: %w", old.Name, err)
	}
	if source.Log, err = box.Records(); err != nil {
		return spec, source, err
	}
	source.Crashed = hasCrashed(source.Log, status.Running)
	for _, r := range source.Log {
		if r.Kind == audit.KindStart {
			source.Held = box.Held
		} else if r.Kind == audit.KindMount && r.Workspace == audit.Printable(source.Root) {
			source.Held = "" // Its last start had no guard.
		}
	}
	const suffix = "-verify-"
	name := strings.TrimRight(old.Name[:min(len(old.Name), 48)], "._-") + suffix + strings.ToLower(rand.Text()[:6])
	spec = manager.Spec{Name: name, User: old.User, Account: old.Account, Dir: source.Root, Config: old.Config}
	spec.Annotations, err = j.annotations()
	return spec, source, err
}

// hasCrashed reports whether a start has lost its VM, or its shim, which then logs no exit.
func hasCrashed(log []audit.Record, running bool) bool {
	unended := 0
	for _, r := range log {
		if r.Kind == audit.KindExec && r.Main {
			unended++
		} else if r.Kind == audit.KindExit && r.Main && r.Error == "" {
			unended--
		}
	}
	return unended > 1 || unended == 1 && !running
}

// writeCheckout puts the files in the sandbox's own root file system, in the place of any that the image has there. So it
// mounts nothing of the host's, and they go when it does.
func writeCheckout(ctx context.Context, s *manager.Sandbox, source checkout.Sandbox) (checkout.Result, error) {
	root, err := s.OpenRoot(ctx)
	if err != nil {
		return checkout.Result{}, err
	}
	defer root.Close()
	dir, err := makeEmptyDir(root, source.Root[1:], s.User)
	if err != nil {
		return checkout.Result{}, fmt.Errorf("make %s in the image: %w", source.Root, err)
	}
	defer dir.Close()
	return checkout.Write(ctx, source, dir, s.User.UID, s.User.GID)
}

func makeEmptyDir(root beneath.Dir, name string, owner manager.User) (beneath.Dir, error) {
	// The image may have links on the way, which lead where they would for the guest.
	err := root.At(".", func(fd int, _ string) error {
		top := beneath.ProcPath(fd)
		resolved, err := securejoin.SecureJoin(top, name)
		if err != nil || resolved == top {
			return cmp.Or(err, errors.New("it leads to /"))
		}
		name = resolved[len(top)+1:]
		return errors.Join(os.RemoveAll(resolved), os.MkdirAll(path.Dir(resolved), 0o755))
	})
	if err == nil {
		err = root.Make(name, beneath.Spec{Mode: unix.S_IFDIR | 0o755, UID: owner.UID, GID: owner.GID})
	}
	if err != nil {
		return beneath.Dir{}, err
	}
	return root.Sub(name)
}

func (j Job) describe(sandbox, start string, made checkout.Result) *report.Verification {
	v := &report.Verification{
		Version: version, Command: audit.ShowCommand(j.Command), Dir: escape.Text(j.Dir), Setup: audit.Printable(j.Project.Setup), Sandbox: sandbox,
		Image: escape.Text(j.Subject.Spec.Image), ImageDigest: j.Subject.Image.Digest,
		Tree: made.Tree, Start: start, Head: made.Head, Changed: len(made.Changes), Notable: []report.ChangedFile{}, LeftOut: []string{},
	}
	// A script that the command names is a test, whatever it is called.
	named := map[string]bool{}
	for word := range strings.FieldsFuncSeq(strings.Join(j.Command, " "), func(r rune) bool { return strings.ContainsRune(" \t\n;&|()<>'\"", r) }) {
		named[path.Join(j.Dir, word)] = true
	}
	for _, c := range made.Changes {
		kind := kindOf(c)
		if kind == "" && named[c.Path] {
			kind = "test"
		}
		if kind != "" {
			v.Notable = append(v.Notable, report.ChangedFile{Kind: kind, Action: c.Action, Path: escape.Text(c.Path)})
		}
	}
	for _, name := range made.LeftOut {
		v.LeftOut = append(v.LeftOut, escape.Text(name))
	}
	return v
}

// check runs the setup, cuts the network, and returns the command's exit status.
func (j Job) check(ctx context.Context, s *manager.Sandbox) (int, error) {
	if j.Project.Setup != "" {
		fmt.Fprintf(j.Stderr, "agentbox: running the project's setup: %s\n", escape.Truncate(j.Project.Setup, 200))
		status, err := s.Run(ctx, manager.Command{Args: []string{"sh", "-c", j.Project.Setup}, Stdout: j.Stderr, Stderr: j.Stderr})
		if err != nil {
			return 0, fmt.Errorf("run the project's setup: %w", err)
		} else if status != 0 {
			return 0, fmt.Errorf("the project's setup exited with %d; `agentbox log --denied %s` shows what it was refused", status, s.Spec.Name)
		}
	}
	if err := cutNetwork(s.Box().Socket); err != nil {
		return 0, err
	}
	status, err := s.Run(ctx, manager.Command{Args: j.Command, Dir: path.Join(s.Spec.Dir, j.Dir), Stdout: j.Stdout, Stderr: j.Stderr})
	if err == nil && status != 0 && !s.Box().Socket.Running() {
		err = errors.New("the sandbox stopped before the command had ended")
	}
	return status, err
}
