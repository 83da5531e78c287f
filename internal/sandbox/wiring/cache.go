package wiring

import (
	"context"
	"os"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/cache"
	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/internal/sandbox/mounts"
)

// cacheWatcherName is the argv[0] of the process that frees caches.
const cacheWatcherName = "agentbox-caches"

func (c Config) cacheOwner() cache.Owner {
	owner := cache.Owner{Container: c.Container, DockerDir: c.Container.DockerDir(mounts.Sources(c.Plan))}
	if c.Pod && c.PodUID != "" && !c.Container.Docker {
		owner.Pod = c.PodNamespace + "/" + c.Name + "/" + c.PodUID
	}
	return owner
}

// openCache opens the sandbox's cache if it is to have one, and otherwise frees any that it had.
func (b *Box) openCache(ctx context.Context) (err error) {
	store, owner := boxes.HostDirs.Caches(), b.config.cacheOwner()
	if !b.origin.hasCache(b.config.Policy) {
		if err := store.Drop(ctx, owner); err != nil {
			log.G(ctx).Warn(err)
		}
		return nil
	}
	if b.cache, err = store.Open(ctx, owner); err == nil {
		b.onClose(b.cache.Close)
	}
	return err
}

// watchCaches starts the host's one process that frees the caches of removed containers, unless that runs or has
// nothing to do. The calling process must not have joined the sandbox's cgroup.
func watchCaches() error {
	lock, err := boxes.HostDirs.Caches().WatchLock()
	if lock == nil {
		return err
	}
	defer lock.Close()
	return launch.Detach(lock, []string{"GOMAXPROCS=1"}, cacheWatcherName)
}

// Main never returns if this process was started to watch the caches, and does nothing otherwise.
func Main() {
	if len(os.Args) != 1 || os.Args[0] != cacheWatcherName {
		return
	}
	go exitOnceUninstalled()
	if boxes.HostDirs.Caches().Watch(context.Background(), os.NewFile(3, "lock")) != nil {
		os.Exit(1)
	}
	os.Exit(0)
}

// exitOnceUninstalled also follows an upgrade, after which the next start of a sandbox starts the new program.
func exitOnceUninstalled() {
	for range time.Tick(time.Minute) {
		var program unix.Stat_t
		if unix.Stat("/proc/self/exe", &program) == nil && program.Nlink == 0 {
			os.Exit(0)
		}
	}
}

// cacheName is the same for each run of a container, and differs between those of a pod.
func (c *container) cacheName() string {
	switch {
	case c.id == sandbox.FirstID:
		return "first"
	case c.member.Name != "":
		return "name-" + c.member.Name
	}
	return "id-" + c.member.ID
}

// reportCache tells the log, and the first container that anyone listens to, if the cache was lost. The guest
// must be ready.
func (c *container) reportCache() {
	b := c.box
	if b.cache == nil || b.config.Pod && c.id == sandbox.FirstID {
		return
	}
	for _, notice := range b.cache.TakeNotices() {
		b.audit.Add(audit.Record{Source: audit.Host, Kind: audit.KindPolicy, Action: audit.ActionWarning, Reason: notice})
		c.notices = append(c.notices, notice)
	}
}
