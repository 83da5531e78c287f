package cache

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestOneWatcherFreesEachCacheWhenItsContainerGoes(t *testing.T) {
	s, containers := Store(t.TempDir()), t.TempDir()
	if lock, err := s.WatchLock(); lock != nil || err != nil {
		t.Fatalf("an empty store wants a watcher: %v", err)
	}
	add := func(id string) (Owner, *Disk) {
		o := container(id, 0)
		o.Container.Docker, o.DockerDir = true, filepath.Join(containers, id)
		check(t, os.Mkdir(o.DockerDir, 0o700))
		return o, load(t, s, o, "1", size)
	}
	isKept := func(o Owner) bool { _, err := os.Stat(s.dirOf(o)); return err == nil }
	running, inUse := add("running")
	lock, err := s.WatchLock()
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	ended := make(chan error)
	go func() { ended <- s.Watch(ctx, lock) }()
	if second, err := s.WatchLock(); second != nil || err != nil {
		t.Errorf("there could be a second watcher: %v", err)
	}

	kept, disk := add("kept")
	disk.Close()
	removed, disk := add("removed")
	disk.Close()
	check(t, os.Remove(running.DockerDir))
	check(t, os.Remove(removed.DockerDir))
	for isKept(removed) {
		check(t, ctx.Err())
		time.Sleep(time.Millisecond)
	}
	if !isKept(kept) || !isKept(running) {
		t.Error("it has freed a cache that has a container or a VM")
	}

	check(t, os.Remove(kept.DockerDir))
	inUse.Close()
	check(t, <-ended)
	if isKept(kept) || isKept(running) {
		t.Error("it has ended with work left")
	}
}
