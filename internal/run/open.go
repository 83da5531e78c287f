package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/policy"
)

// Opened is a sandbox that is ready for the plan's command. Call Release or Abandon, once.
type Opened struct {
	*Hold
	// New says that this run has created it.
	New bool
	// before is the sandbox as the last run left it, if this run has changed its spec.
	before *manager.Sandbox
	// used says that the user's code has run in it.
	used bool
}

// Open creates the sandbox or continues it, and runs the setup command if that is due. Its output and any notices go to
// progress. If Open fails, a sandbox that was there is as it was, and a new one is gone.
func (p *Plan) Open(ctx context.Context, m *manager.Manager, progress io.Writer) (_ *Opened, err error) {
	defer func() { err = explain(err) }()
	if err := p.complete(ctx); err != nil {
		return nil, err
	}
	sweep(ctx, m)
	s, unlock, err := p.claim(ctx, m)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := p.chooseImage(ctx, m, s); err != nil {
		return nil, err
	}
	for _, prepare := range p.BeforeStart {
		if err := prepare(ctx, m, &p.Spec); err != nil {
			return nil, err
		}
	}
	o := &Opened{New: s == nil}
	if o.New {
		s, err = p.create(ctx, m)
	} else {
		s, o.before, err = p.update(ctx, s)
	}
	if err != nil {
		return nil, err
	}
	o.Hold = &Hold{Sandbox: s, m: m}
	if err := p.start(ctx, o, progress); err != nil {
		return nil, errors.Join(err, o.abandon(context.WithoutCancel(ctx)))
	}
	return o, nil
}

// explain adds the fix to an error that has come from containerd or a helper as text.
func explain(err error) error {
	if err != nil && strings.Contains(strings.ToLower(err.Error()), unix.ENOSPC.Error()) {
		return fmt.Errorf("%w; free some space on that disk, as with `agentbox prune` or `agentbox rm`", err)
	}
	return err
}

// Abandon is Release for a run whose command could not be started. A new sandbox is removed.
func (o *Opened) Abandon(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	unlock, err := o.m.Lock(ctx, o.Spec.Name)
	if err != nil {
		return err
	}
	defer unlock()
	return o.abandon(ctx)
}

func (o *Opened) abandon(ctx context.Context) error {
	inUse, err := o.release(ctx)
	switch {
	case inUse || err != nil:
	case o.New && o.used:
		err = o.Remove(ctx) // Its log says what went wrong, and undo takes back what it did.
	case o.New:
		err = o.Purge(ctx)
	case o.before != nil:
		_, err = o.Update(ctx, o.before.Spec)
	}
	return err
}

func fullName(ref string) (string, error) {
	named, err := reference.ParseDockerRef(strings.TrimSpace(ref))
	if err != nil {
		return "", fmt.Errorf("%.200q cannot name an image: %w", ref, err)
	}
	return named.String(), nil
}

func localImage(ctx context.Context, m *manager.Manager, ref string) (string, error) {
	name, err := fullName(ref)
	if err != nil {
		return "", err
	}
	if _, err = m.Client().GetImage(m.Context(ctx), name); errdefs.IsNotFound(err) {
		err = fmt.Errorf("containerd has no image %s; pull it, or name another with --image", name)
	}
	return name, err
}

func (p *Plan) chooseImage(ctx context.Context, m *manager.Manager, s *manager.Sandbox) (err error) {
	if s == nil {
		// The shim would say the same, but only after a pull that may take minutes.
		if _, err := p.accelerator(); err != nil {
			return err
		}
		p.Spec.Image, err = p.EnsureImage(ctx, m, cmp.Or(p.Image, p.DefaultImage))
		return err
	}
	p.Spec.Image = s.Spec.Image
	if name, _ := fullName(p.Image); p.Image != "" && name != s.Spec.Image && p.Image != s.Spec.Image {
		return fmt.Errorf("%s was made from the image %s, which has its home directory, so it cannot have %s; "+
			"start a second sandbox with --name, or start afresh after `agentbox rm %[1]s`", s.Spec.Name, s.Spec.Image, escape.Text(p.Image))
	}
	return nil
}

func (p *Plan) create(ctx context.Context, m *manager.Manager) (*manager.Sandbox, error) {
	if p.Project.Head != "" {
		p.Spec.Labels[CommitLabel] = p.Project.Head
	}
	if p.Temporary {
		p.Spec.Labels[temporaryLabel] = "true"
	}
	return m.Create(ctx, p.Spec)
}

// update gives a stopped sandbox the plan's spec, and returns it as it is and as it was. One that is in use keeps its own.
func (p *Plan) update(ctx context.Context, s *manager.Sandbox) (now, before *manager.Sandbox, err error) {
	running, err := s.Running(ctx)
	if err != nil {
		return nil, nil, err
	}
	if running && isHeld(s) {
		if difference := p.difference(s.Spec); difference != "" {
			return nil, nil, fmt.Errorf("%s is running with %s; join it as it is with `agentbox attach %[1]s` or `agentbox exec %[1]s -- COMMAND`, "+
				"end it with `agentbox stop %[1]s`, or start a second sandbox with --name", s.Spec.Name, difference)
		}
		return s, nil, nil
	}
	if err := s.Stop(ctx, leftoverGrace); err != nil {
		return nil, nil, err
	}
	if err := p.checkHeldWrites(s); err != nil {
		return nil, nil, err
	}
	labels := maps.Clone(s.Spec.Labels)
	maps.Copy(labels, p.Spec.Labels)
	p.Spec.Labels = labels
	now, err = s.Update(ctx, p.Spec)
	return now, s, err
}

// difference says what a running sandbox lacks of the plan. It may have more than an agent needs, but only just what
// the user asked for. Offers do not count: they change as soon as the agent adds a manifest.
func (p *Plan) difference(has manager.Spec) string {
	for _, key := range slices.Sorted(maps.Keys(p.required)) {
		theirs := strings.Split(has.Annotations[key], "\n")
		for entry := range strings.SplitSeq(p.required[key], "\n") {
			if !slices.Contains(theirs, entry) {
				return "no " + escape.Truncate(strings.TrimPrefix(key, policy.AnnotationPrefix)+"="+entry, 200)
			}
		}
	}
	want := p.Spec
	switch {
	case has.Labels[askedLabel] != want.Labels[askedLabel]:
		return "flags or a project policy that this run does not have"
	case has.Config != want.Config:
		return "another --config"
	case has.User != want.User:
		return "another owner of the project"
	case !isSubset(want.Mounts, has.Mounts) || !isSubset(want.Env, has.Env):
		return "other mounts or variables"
	}
	return ""
}

func isSubset[T comparable](some, all []T) bool {
	return !slices.ContainsFunc(some, func(v T) bool { return !slices.Contains(all, v) })
}

// checkHeldWrites refuses to leave review mode while writes wait, since the guest's next change would release them.
func (p *Plan) checkHeldWrites(s *manager.Sandbox) error {
	mode := p.policy.Workspace().Mode
	stores, err := held.List(s.Box().Held)
	for _, store := range stores {
		if w, err := held.Describe(store); err != nil || w.Mode != policy.Review || mode == policy.Review {
			continue
		}
		if n, err := held.CountIn(store); err != nil || n > 0 {
			return cmp.Or(err, fmt.Errorf("%s last ran with --review, and has writes waiting; pass --review again, "+
				"or settle them with `agentbox apply %[1]s` or `agentbox discard %[1]s`", s.Spec.Name))
		}
	}
	return err
}

func (p *Plan) start(ctx context.Context, o *Opened, progress io.Writer) error {
	if err := o.Start(ctx); err != nil {
		return err
	}
	h, err := hold(o.m, o.Sandbox)
	if err != nil {
		return err
	}
	o.Hold = h
	fmt.Fprint(progress, escape.Lines(o.TakeNotices()))
	if err := p.reconcile(o, progress); err != nil {
		return err
	}
	for _, port := range p.Ports {
		if _, err := o.Box().Socket.Publish(port.Host, port.Guest); err != nil {
			return err
		}
	}
	for _, prepare := range p.AfterStart {
		if err := prepare(ctx, o.Sandbox, &p.Command); err != nil {
			return err
		}
	}
	return p.runSetup(ctx, o, progress)
}

// reconcile deals with what outlasts a start and could cancel a flag: the seal, and rules that were revoked.
func (p *Plan) reconcile(o *Opened, progress io.Writer) error {
	if o.before == nil {
		return nil
	}
	socket, name := o.Box().Socket, o.Spec.Name
	status, err := socket.Status()
	if err != nil {
		return err
	}
	want, was := p.policy.Summary(), policy.Summary{}
	if earlier, err := p.judge(o.before.Spec.Annotations); err == nil {
		was = earlier.Summary()
	}
	if status.SetupEnds.IsZero() && (!isSubset(want.SetupAllow, was.SetupAllow) || !isSubset(want.SetupSecrets, was.SetupSecrets)) {
		return fmt.Errorf("%s is sealed, so new setup rules and secrets would never apply; start a second sandbox with --name, "+
			"or start afresh after `agentbox rm %[1]s`", name)
	}
	if reflect.DeepEqual(want.Allow, status.Policy.Allow) {
		return nil
	}
	inForce, old := ruleSet(status.Policy.Allow), ruleSet(was.Allow)
	for _, entry := range want.Allow {
		switch {
		case inForce[entry.Rule]:
		case old[entry.Rule]:
			fmt.Fprintf(progress, "agentbox: %s stays revoked, until `agentbox allow %s` lifts that\n", escape.Text(entry.Rule), name)
		default:
			if err := socket.Apply(policy.Change{Action: policy.ActionAllow, Rules: entry.Rule}); err != nil {
				return fmt.Errorf("%s has had %s revoked: %w", name, escape.Text(entry.Rule), err)
			}
		}
	}
	return nil
}

func ruleSet(entries []policy.Entry) map[string]bool {
	set := map[string]bool{}
	for _, entry := range entries {
		set[entry.Rule] = true
	}
	return set
}

// runSetup runs a command that has changed once more, under the policy that is then in force.
func (p *Plan) runSetup(ctx context.Context, o *Opened, progress io.Writer) error {
	if p.Setup == "" {
		return nil
	}
	if done := digest(p.Setup); o.Spec.Labels[setupLabel] != done {
		fmt.Fprintf(progress, "agentbox: running the project's setup: %s\n", escape.Truncate(p.Setup, 200))
		o.used = true
		status, err := o.Run(ctx, manager.Command{Args: []string{"sh", "-c", p.Setup}, Stdout: progress, Stderr: progress})
		if err != nil {
			return fmt.Errorf("run the project's setup: %w", err)
		} else if status != 0 {
			return fmt.Errorf("the project's setup exited with %d; `agentbox log --denied %s` shows what it was refused", status, o.Spec.Name)
		}
		if _, err := o.SetLabels(ctx, map[string]string{setupLabel: done}); err != nil {
			return err
		}
		if o.before != nil {
			o.before.Spec.Labels[setupLabel] = done
		}
	}
	return o.Box().Socket.Seal()
}
