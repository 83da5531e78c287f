package cache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
)

// Sweep says how to look for the caches of containers that have been removed. No engine tells a runtime of that.
type Sweep struct {
	// AskDocker allows a question to the Docker that the environment names, about a container whose directory
	// cannot be seen. Only a person knows that it is the right Docker: another would deny having the container.
	AskDocker bool
	DryRun    bool
}

// Sweep removes the caches whose containers are gone, and returns their paths. It goes on past a failure.
func (s Store) Sweep(ctx context.Context, how Sweep) (removed []string, err error) {
	dirs, err := s.dirs()
	for _, dir := range dirs {
		if ctx.Err() != nil {
			return removed, errors.Join(err, ctx.Err())
		}
		switch gone, failure := how.sweep(ctx, dir); {
		case errors.Is(failure, errInUse) || errors.Is(failure, fs.ErrNotExist):
		case failure != nil:
			err = errors.Join(err, fmt.Errorf("kept %s, since its container may still exist: %w", dir, failure))
		case gone:
			removed = append(removed, dir)
		}
	}
	return removed, err
}

// sweep asks the engine before it takes the lock, so that a slow answer holds up no start.
func (how Sweep) sweep(ctx context.Context, dir string) (gone bool, err error) {
	// Without a record it has no disk either: it is being made, or a crash came first.
	owner, err := readOwner(dir)
	if err == nil {
		if exists, err := how.exists(ctx, owner); err != nil || exists {
			return false, err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	lock, err := tryLock(dir, os.O_RDONLY)
	if err != nil {
		return false, err
	}
	defer lock.Close()
	if now, err := readOwner(dir); now != owner || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err // Another has claimed it meanwhile.
	}
	if how.DryRun {
		return true, nil
	}
	return true, remove(dir)
}

func (how Sweep) exists(ctx context.Context, o Owner) (bool, error) {
	if o.DockerDir != "" {
		// If the directory above is missing too, Docker's disk may only be unmounted.
		_, own := os.Stat(o.DockerDir)
		if _, above := os.Stat(filepath.Dir(o.DockerDir)); above == nil && (own == nil || errors.Is(own, fs.ErrNotExist)) {
			return own == nil, nil
		}
	}
	if o.Container.Docker && !how.AskDocker {
		return true, nil
	}
	exists, err := o.Container.Exists(ctx)
	if err == nil && !exists && o.Pod != "" {
		// A VM that fails to start takes its first container with it, and the kubelet then tries another.
		exists, err = o.Container.HasPod(ctx, path.Base(o.Pod))
	}
	if err != nil {
		return false, errors.New(err.Error()) // A missing socket must not pass for a missing cache.
	}
	return exists, nil
}

// Find returns the path of the cache that belongs to the container with a key, or "" if it has none.
func (s Store) Find(key string) (string, error) {
	dirs, err := s.dirs()
	for _, dir := range dirs {
		if owner, err := readOwner(dir); filepath.Base(dir) == key || err == nil && owner.Container.Key() == key {
			return dir, nil
		}
	}
	return "", err
}

// Drop removes an owner's cache, if it has one.
func (s Store) Drop(ctx context.Context, o Owner) error { return Remove(ctx, s.dirOf(o)) }

// Remove removes the cache at a path, if there is one. It fails if that stays in use.
func Remove(ctx context.Context, dir string) error {
	lock, err := awaitLock(ctx, func() (*os.File, error) { return tryLock(dir, os.O_RDONLY) })
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("remove the cache %s: %w", dir, err)
	}
	defer lock.Close()
	return remove(dir)
}

// remove takes the disk first, so that none is ever without its record.
func remove(dir string) error {
	if err := os.RemoveAll(filepath.Join(dir, diskFile)); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

func (s Store) dirs() (dirs []string, err error) {
	entries, err := os.ReadDir(string(s))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(string(s), entry.Name()))
		}
	}
	return dirs, err
}
