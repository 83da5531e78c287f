package fleet

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/beneath"
)

const (
	maxMounts     = 16
	removedPrefix = ".removed-"
)

var volumeName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)

// Volume is a directory that outlasts sandboxes, and that any number of them can mount. It is stored as NAME.ID.
type Volume struct{ ID, Name string }

func (f *Fleet) volumeDir(v ...Volume) string {
	dir := filepath.Join(paths.Volumes, f.Manager.Options().Namespace)
	for _, v := range v {
		dir = filepath.Join(dir, v.Name+"."+v.ID)
	}
	return dir
}

// Volumes lists them by name.
func (f *Fleet) Volumes() (all []Volume, err error) {
	entries, err := os.ReadDir(f.volumeDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if name, id, ok := strings.Cut(e.Name(), "."); ok && name != "" {
			all = append(all, Volume{id, name})
		}
	}
	return all, err
}

// Volume finds one by its id.
func (f *Fleet) Volume(id string) (Volume, error) {
	all, err := f.Volumes()
	if i := slices.IndexFunc(all, func(v Volume) bool { return v.ID == id }); i >= 0 {
		return all[i], nil
	} else if err != nil {
		return Volume{}, err
	}
	return Volume{}, failf(ErrNotFound, "there is no volume %.80q", id)
}

// OpenVolume opens a volume's files. Guests have written them, so any may be a link, a pipe or a socket.
func (f *Fleet) OpenVolume(id string) (*os.Root, error) {
	v, err := f.Volume(id)
	if err != nil {
		return nil, err
	}
	return os.OpenRoot(f.volumeDir(v))
}

// CreateVolume makes an empty one, in which any user of a sandbox can write.
func (f *Fleet) CreateVolume(name string) (Volume, error) {
	if !volumeName.MatchString(name) {
		return Volume{}, failf(ErrInvalid, "%.80q cannot name a volume; use up to 63 letters, digits, hyphens and underscores", name)
	}
	f.storeMu.Lock()
	defer f.storeMu.Unlock()
	switch all, err := f.Volumes(); {
	case err != nil:
		return Volume{}, err
	case slices.ContainsFunc(all, func(v Volume) bool { return v.Name == name }):
		return Volume{}, failf(ErrConflict, "there is a volume %s already", name)
	case len(all) >= MaxStored:
		return Volume{}, failf(ErrFull, "this host has %d volumes, which is the limit; destroy some", MaxStored)
	}
	v := Volume{newID("vol"), name}
	// Only root gets past the directories above it, whatever modes a guest gives to its files.
	if err := os.MkdirAll(f.volumeDir(v), 0o700); err != nil {
		return Volume{}, err
	}
	return v, os.Chmod(f.volumeDir(v), 0o777)
}

// DeleteVolume refuses one that a sandbox has, even a paused one.
func (f *Fleet) DeleteVolume(id string) error {
	v, err := f.Volume(id)
	if err != nil {
		return err
	}
	f.mu.Lock()
	for _, e := range f.entries {
		if slices.Contains(slices.Collect(maps.Values(e.Volumes)), v.Name) {
			err = failf(ErrConflict, "the sandbox %s has the volume %s; kill that first", e.id, v.Name)
		}
	}
	if err == nil {
		err = os.Rename(f.volumeDir(v), filepath.Join(f.volumeDir(), removedPrefix+v.ID))
	}
	f.mu.Unlock()
	if err != nil {
		return err
	}
	return f.sweepVolumes()
}

func (f *Fleet) sweepVolumes() error {
	removed, err := filepath.Glob(filepath.Join(f.volumeDir(), removedPrefix+"*"))
	for _, dir := range removed {
		err = errors.Join(err, os.RemoveAll(dir))
	}
	return err
}

// mounts is the only way in which a call decides what of the host's a sandbox gets.
func (f *Fleet) mounts(volumes map[string]string) (mounts []manager.Mount, err error) {
	if len(volumes) == 0 {
		return nil, nil
	} else if len(volumes) > maxMounts {
		return nil, failf(ErrInvalid, "a sandbox has at most %d volumes", maxMounts)
	}
	all, err := f.Volumes()
	if err != nil {
		return nil, err
	}
	for _, at := range slices.Sorted(maps.Keys(volumes)) {
		clean := path.Clean(at)
		reserved := func(dir string) bool { return beneath.Within(clean, dir) || beneath.Within(dir, clean) }
		if !path.IsAbs(at) || slices.ContainsFunc([]string{"/proc", "/sys", "/dev", "/.agentbox", "/etc/hosts", "/etc/resolv.conf"}, reserved) {
			return nil, failf(ErrInvalid, "a volume cannot be mounted at %.200q; give an absolute path of its own, such as /data", at)
		}
		i := slices.IndexFunc(all, func(v Volume) bool { return v.Name == volumes[at] })
		if i < 0 {
			return nil, failf(ErrInvalid, "there is no volume %.80q; create it first", volumes[at])
		}
		mounts = append(mounts, manager.Mount{Source: f.volumeDir(all[i]), Destination: clean})
	}
	return mounts, nil
}
