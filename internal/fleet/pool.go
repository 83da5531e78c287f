package fleet

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/agentbox/agentbox/internal/host/hostconfig"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
	"github.com/agentbox/agentbox/internal/version"
	"github.com/agentbox/agentbox/policy"
)

const (
	poolInterval = 5 * time.Second
	// refillDelay lets the sandbox that has just left a pool run its first command before another boots beside it.
	refillDelay = 500 * time.Millisecond
	minPoolAge  = 10 * time.Second
)

// configStamp changes with anything that a shim reads as it starts. A pooled sandbox has the policy of that moment.
func (f *Fleet) configStamp() string {
	main := f.Config
	if main == "" {
		main = policy.DefaultConfigPath
	}
	dropIns, _ := filepath.Glob(filepath.Join(hostconfig.DropInDir(f.Config), "*.toml")) // It fails only on a bad pattern.
	sum := sha256.New()
	fmt.Fprintln(sum, version.Version, f.Deny)
	for _, name := range append(dropIns, main) {
		if info, err := os.Stat(name); err == nil {
			fmt.Fprintln(sum, name, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%.12x", sum.Sum(nil))
}

func (f *Fleet) wakePools() {
	select {
	case f.refill <- struct{}{}:
	default:
	}
}

// keepPools keeps each template's pool full and fresh, until Close.
func (f *Fleet) keepPools() {
	for last := ""; ; {
		problem := ""
		if err := f.fillPools(); err != nil && f.life.Err() == nil {
			if problem = err.Error(); problem != last {
				f.Warn(err)
			}
		}
		last = problem
		wait := time.After(poolInterval)
		select {
		case <-f.refill:
			wait = time.After(refillDelay)
		case <-wait:
			continue
		case <-f.life.Done():
		}
		select {
		case <-wait:
		case <-f.life.Done():
			return
		}
	}
}

func (f *Fleet) fillPools() (failure error) {
	stamp := f.configStamp()
	cfg, err := f.loadConfig()
	if err != nil {
		return err
	}
	f.dropPooled(func(e *entry) bool { return e.Pool != stamp })
	for _, name := range cfg.TemplateNames() {
		if t, _ := cfg.Template(name); t.Pool > 0 {
			if err := f.fillPool(cfg, t, stamp); err != nil {
				failure = fmt.Errorf("fill the pool of the template %s: %w", name, err)
			}
		}
	}
	return failure
}

func (f *Fleet) fillPool(cfg *policy.Config, t policy.Template, stamp string) error {
	p, err := f.plan(cfg, Settings{Template: t.Name}, nil)
	if err != nil {
		return err
	}
	p.State, p.Pool = stateFilling, stamp
	name, err := f.image(f.life, t.Image)
	if err != nil {
		return err
	}
	image, err := f.Manager.Client().ImageService().Get(f.life, name)
	if err != nil {
		return err
	}
	maxAge := maxPoolAge(p.policy)
	f.dropPooled(func(e *entry) bool {
		return e.Base == t.Name && (e.box.Image.Digest != image.Target.Digest.String() || time.Since(e.Booted) > maxAge)
	})
	for f.life.Err() == nil && f.configStamp() == stamp && f.pooled(t.Name) < t.Pool {
		if err := checkMemory(); err != nil {
			return err
		}
		f.mu.Lock()
		e := f.add(p.record)
		f.mu.Unlock()
		if err = f.boot(f.life, e, p.spec); err == nil {
			f.warmUp(e)
			err = f.update(e, func(r *record) { r.State = statePooled })
		}
		if err != nil {
			f.warn(e, f.remove(e))
		}
		e.release()
		if err != nil {
			return err
		}
	}
	return nil
}

// warmUp runs a shell once, since a guest's first command takes about three times as long as the next.
func (f *Fleet) warmUp(e *entry) {
	ctx, cancel := context.WithTimeout(f.life, time.Minute)
	defer cancel()
	_, _ = inside.Sandbox{Socket: e.box.Box().Socket}.Run(ctx, inside.Shell("true"), io.Discard, io.Discard) // An image need have no shell.
}

// maxPoolAge is a tenth of the shortest of the policy's time limits, which run while a sandbox waits.
func maxPoolAge(p *policy.Policy) time.Duration {
	limits, age := []time.Duration{p.TTL(), p.Idle()}, MaxTimeout
	if p.InSetup() {
		limits = append(limits, p.SetupTimeout())
	}
	for _, limit := range limits {
		if limit > 0 {
			age = min(age, limit/10)
		}
	}
	return max(age, minPoolAge)
}

func (f *Fleet) pooled(template string) (n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range f.entries {
		if e.State == statePooled && e.Base == template {
			n++
		}
	}
	return n
}

func (f *Fleet) dropPooled(unwanted func(*entry) bool) {
	for _, e := range f.all() {
		f.mu.Lock()
		drop := e.State == statePooled && unwanted(e) && e.turn.TryAcquire(1)
		f.mu.Unlock()
		if drop {
			f.warn(e, f.remove(e))
			e.release()
		}
	}
}
