package mounts

import (
	"fmt"
	"path"
	"regexp"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// defaultScratch is kept on the VM's own disk, since a nested engine's overlay cannot be on the share.
var defaultScratch = []string{"/var/lib/docker", "/var/lib/containerd"}

// DefaultScratch returns the scratch paths that a container has unasked.
func DefaultScratch() []string { return slices.Clone(defaultScratch) }

// imageVolume matches the anonymous volumes that engines make for an image's VOLUME.
var imageVolume = regexp.MustCompile(`/volumes/([^/]+/)?[0-9a-f]{64}(/_data)?$`)

// planDisk decides which paths are on the VM's disk. One that is named both as scratch and as a cache is a cache.
func (p *Plan) planDisk(c Config, withDefaults bool) error {
	rules := c.Policy.ExpandedWorkspace()
	scratch, cache := p.inContainer(rules.Scratch), p.inContainer(rules.Cache)
	if c.Saved != nil {
		scratch, cache = append(scratch, c.Saved.Scratch...), append(cache, c.Saved.Cache...)
	}
	p.addScratch(slices.Concat(scratch, cache), withDefaults)
	for _, name := range p.scratch {
		if !slices.Contains(cache, name) {
			continue
		}
		if c.Saved != nil && !slices.Contains(c.Saved.Cache, name) {
			return c.Snapshot.Refuse(fmt.Errorf("it has no cache at %s, and a fork cannot add one; take it out of mounts.cache", name))
		}
		p.cache = append(p.cache, name)
	}
	return nil
}

// inContainer returns the paths in the container that a setting's entries stand for.
func (p *Plan) inContainer(named []string) (paths []string) {
	for _, name := range p.withHostPaths(named) {
		if path.IsAbs(name) {
			paths = append(paths, name)
			continue
		}
		for _, b := range p.binds {
			if b.origin != "" && b.IsDir {
				paths = append(paths, path.Join(b.destination, name))
			}
		}
	}
	return paths
}

// addScratch mounts scratch directories, wherever the container has no mount of its own but an image's
// VOLUME. Without withDefaults, the default paths only replace such volumes.
func (p *Plan) addScratch(paths []string, withDefaults bool) {
	for i, b := range p.binds {
		if b.origin == "" && imageVolume.MatchString(b.Path) && slices.Contains(slices.Concat(paths, defaultScratch), b.destination) {
			b.Close()
			delete(p.binds, i)
			p.scratch = append(p.scratch, b.destination)
		}
	}
	for _, name := range defaultScratch {
		if withDefaults && !p.hasMount(func(at string) bool { return beneath.Within(name, at) || beneath.Within(at, name) }) {
			paths = append(paths, name)
		}
	}
	slices.Sort(paths)
	for _, name := range paths {
		if !p.hasMount(func(at string) bool { return at == name }) {
			p.scratch = append(p.scratch, name)
			p.addGuestMount(name)
		}
	}
}

func (p *Plan) hasMount(at func(destination string) bool) bool {
	return slices.ContainsFunc(p.spec.Mounts, func(m specs.Mount) bool { return at(m.Destination) })
}

// inMountOrder puts each scratch directory before the mounts that it would otherwise cover.
func (p *Plan) inMountOrder(mounts []specs.Mount) (ordered []specs.Mount) {
	for _, m := range mounts {
		at := slices.IndexFunc(ordered, func(other specs.Mount) bool { return beneath.Within(other.Destination, m.Destination) })
		if at < 0 || !slices.Contains(p.scratch, m.Destination) {
			at = len(ordered)
		}
		ordered = slices.Insert(ordered, at, m)
	}
	return ordered
}
