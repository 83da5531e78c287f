// Package fusefs speaks FUSE for a guarded workspace. It keeps the kernel's nodes and open files, turns
// each request into an operation on a path, and leaves every decision about that to package enforce.
//
// Requests come from the host's kernel on behalf of virtiofsd, so they are well formed, but a hostile
// guest chooses them. Each is judged by the path that it acts on at that moment, and no link is followed.
package fusefs

import (
	"path"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/enforce"
	"github.com/agentbox/agentbox/internal/workspace/held"
)

// FS is a file system to serve. Its methods but Close are those of [fuse.RawFileSystem].
type FS struct {
	fuse.RawFileSystem
	// top is the workspace itself: "." or, if it is one file, that file's name.
	top string
	// NameLife is how long the kernel may keep a name that has just been made or listed. Change it only before serving.
	NameLife time.Duration

	// mu guards all below. Only I/O on an open file of the host's goes on without it. virtiofsd sends
	// one request at a time, so finer locks would gain nothing.
	mu          sync.Mutex
	enforcer    *enforce.Enforcer
	tree        enforce.Tree
	nodes       nodes
	handles     handles
	listings    map[uint64]*listing
	lastListing uint64
	// namesExpire is when the kernel will have dropped every name that it was allowed to keep.
	namesExpire time.Time
}

// New returns the file system for a store's workspace. report gets each event in turn.
func New(c enforce.Config, store *held.Store, report func(enforce.Event)) (_ *FS, err error) {
	f := &FS{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), top: path.Join(".", c.File), NameLife: cacheLife,
		nodes: newNodes(), handles: newHandles(), listings: map[uint64]*listing{},
	}
	if f.enforcer, err = enforce.New(c, store, openFiles{f}, report); err != nil {
		return nil, err
	}
	f.tree = f.enforcer.Tree()
	return f, nil
}

// MountOptions returns the options that an FS is to be served with.
func MountOptions() *fuse.MountOptions {
	return &fuse.MountOptions{
		Name: "agentbox", AllowOther: true, MaxWrite: 1 << 20,
		DisableSplice: true, // The jail has no /dev/null to empty a pipe into.
		// With the second, the kernel leaves setuid bits to the guard, and asks nothing before each write.
		// With the third, it leaves the umask to the guard, since a default ACL overrides that.
		// With the last, it asks for attributes with a listing only while they are being used.
		ExtraCapabilities: fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_HANDLE_KILLPRIV_V2 | fuse.CAP_DONT_MASK | fuse.CAP_READDIRPLUS_AUTO,
	}
}

func (f *FS) Init(server *fuse.Server) {
	f.handles.server, f.handles.passthrough = server, server.KernelSettings().Flags64()&fuse.CAP_PASSTHROUGH != 0
}

// Close leaves the held writes as they are to stay. No request is served after it.
func (f *FS) Close() error {
	f.mu.Lock()
	return f.enforcer.Locked(func() error {
		for _, h := range f.handles.byID {
			f.release(h)
		}
		for id := range f.handles.replaced {
			f.handles.dropReplaced(id)
		}
		f.enforcer.DropLeftovers()
		return f.tree.Sync()
	})
}

func status(err error) fuse.Status { return fuse.Status(enforce.Errno(err)) }

// read runs a request that changes nothing.
func (f *FS) read(request func() error) fuse.Status { return f.answer(f.enforcer.View, request) }

// write runs a request that may change something.
func (f *FS) write(request func() error) fuse.Status { return f.answer(f.enforcer.Update, request) }

func (f *FS) Lookup(_ <-chan struct{}, in *fuse.InHeader, base string, out *fuse.EntryOut) fuse.Status {
	return f.read(func() error {
		at, err := f.nodes.place(in.NodeId, base)
		if err == nil {
			f.enforcer.BeforeLookup(at.path)
			_, err = f.lookUp(at, out)
		}
		return err
	})
}

// lookUp gives the kernel one more reference to the node at a place.
func (f *FS) lookUp(at place, out *fuse.EntryOut) (*node, error) {
	info, err := f.tree.Stat(at.path)
	if err != nil {
		return nil, err
	}
	return f.enter(at, &info, out), nil
}

// enter is lookUp, for a file that has been found.
func (f *FS) enter(at place, info *beneath.Info, out *fuse.EntryOut) *node {
	// A request to write names only the node, so names may share one only if writes go the same way for all.
	n := f.nodes.remember(at.link, info, func(other *node) bool {
		otherName, _, _ := f.locate(other)
		return f.enforcer.SameRoute(at.path, otherName, other.kind)
	})
	out.NodeId = n.id
	out.SetAttrTimeout(cacheLife)
	fillAttr(&out.Attr, n, info)
	return n
}

// locate returns a path that leads to a node now. If none does, ESTALE has the guest look again.
func (f *FS) locate(n *node) (string, beneath.Info, error) {
	for name := range n.paths() {
		if info, err := f.tree.Stat(name); err == nil && n.is(&info) {
			return name, info, nil
		}
	}
	return "", beneath.Info{}, unix.ESTALE
}

func (f *FS) Forget(id, lookups uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.nodes.forget(id, lookups)
	if f.nodes.byID[id] == nil {
		f.handles.dropReplaced(id)
	}
}

func (f *FS) Readlink(_ <-chan struct{}, in *fuse.InHeader) (target []byte, result fuse.Status) {
	result = f.read(func() error {
		name, _, err := f.locate(f.nodes.byID[in.NodeId])
		var text string
		if old := f.handles.replaced[in.NodeId]; err != nil && old != nil {
			text, err = beneath.ReadlinkFD(old.FD)
		} else if err == nil {
			text, err = f.tree.Readlink(name)
		}
		target = []byte(text)
		return err
	})
	return target, result
}

// Access allows all, since the guest's kernel checks permissions.
func (f *FS) Access(<-chan struct{}, *fuse.AccessIn) fuse.Status { return fuse.OK }

func (f *FS) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	st, err := f.tree.StatFS(f.top)
	*out = fuse.StatfsOut{
		Blocks: st.Blocks, Bfree: st.Bfree, Bavail: st.Bavail, Files: st.Files, Ffree: st.Ffree,
		Bsize: uint32(st.Bsize), Frsize: uint32(st.Frsize), NameLen: uint32(st.Namelen),
	}
	return status(err)
}
