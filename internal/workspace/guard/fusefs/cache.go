package fusefs

import (
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// cacheLife is how long the host's kernel keeps attributes and some names. The guest has a cache of its own, so this
	// need only last for one of its requests, which virtiofsd turns into several calls.
	cacheLife = 20 * time.Millisecond
	// tick is the longest period of a kernel's clock. It may keep an answer for two more than it was told.
	tick = 10 * time.Millisecond
)

// cacheName lets the kernel keep a name that virtiofsd is about to look up, as it does one that it has made or listed.
// Other names are never cached: the guest asks for them only when it needs the truth.
func (f *FS) cacheName(out *fuse.EntryOut) {
	if f.NameLife > 0 {
		out.SetEntryTimeout(f.NameLife)
		f.namesExpire = time.Now().Add(f.NameLife + 2*tick)
	}
}

// answer runs a request under the lock. ESTALE has the guest look a name up again, but only once, so it is not given
// while the kernel could answer that from its cache.
func (f *FS) answer(within func(func() error) error, request func() error) fuse.Status {
	f.mu.Lock()
	result, expiry := status(within(request)), f.namesExpire
	f.mu.Unlock()
	if result == fuse.Status(unix.ESTALE) {
		time.Sleep(time.Until(expiry))
	}
	return result
}
