package fusefs

import (
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/enforce"
)

func (f *FS) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, base string, out *fuse.EntryOut) fuse.Status {
	return f.makeNode(&in.InHeader, base, beneath.Spec{Mode: unix.S_IFDIR | in.Mode&0o7777}, in.Umask, out)
}

func (f *FS) Mknod(_ <-chan struct{}, in *fuse.MknodIn, base string, out *fuse.EntryOut) fuse.Status {
	return f.makeNode(&in.InHeader, base, beneath.Spec{Mode: in.Mode}, in.Umask, out)
}

func (f *FS) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, base string, out *fuse.EntryOut) fuse.Status {
	return f.makeNode(in, base, beneath.Spec{Mode: unix.S_IFLNK, Target: target}, 0, out)
}

func (f *FS) makeNode(in *fuse.InHeader, base string, spec beneath.Spec, umask uint32, out *fuse.EntryOut) fuse.Status {
	spec.UID, spec.GID = in.Uid, in.Gid
	return f.write(func() error {
		at, err := f.nodes.place(in.NodeId, base)
		if err != nil {
			return err
		}
		if err := f.enforcer.Make(at.path, spec, umask, func() { f.nodes.detach(at.link) }); err != nil {
			return err
		}
		n, err := f.lookUp(at, out)
		if err == nil && f.enforcer.MayCache(at.path, n.kind) {
			f.cacheName(out)
		}
		return err
	})
}

func (f *FS) Create(_ <-chan struct{}, in *fuse.CreateIn, base string, out *fuse.CreateOut) fuse.Status {
	spec := beneath.Spec{Mode: unix.S_IFREG | in.Mode&0o7777, UID: in.Uid, GID: in.Gid}
	return f.write(func() error {
		at, err := f.nodes.place(in.NodeId, base)
		if err != nil {
			return err
		}
		var n *node
		file, err := f.enforcer.Create(at.path, spec, in.Umask, int(in.Flags), func() (_ enforce.Ref, err error) {
			f.nodes.detach(at.link)
			if n, err = f.lookUp(at, &out.EntryOut); err != nil {
				return enforce.Ref{}, err
			}
			return n.ref(at.path), nil
		})
		switch {
		case err == nil:
			f.handles.add(n, file, int(in.Flags), &out.OpenOut)
			if file.StaysOnHost { // So it is an ordinary file.
				f.cacheName(&out.EntryOut)
			}
		case n != nil:
			f.nodes.forget(n.id, 1)
		case errors.Is(err, unix.EEXIST) && in.Flags&unix.O_EXCL == 0:
			return unix.ESTALE // The host has made it since the lookup, which the kernel will repeat.
		}
		return err
	})
}

func (f *FS) Link(_ <-chan struct{}, in *fuse.LinkIn, base string, out *fuse.EntryOut) fuse.Status {
	return f.write(func() error {
		n := f.nodes.byID[in.Oldnodeid]
		name, _, err := f.locate(n)
		if err != nil {
			return err
		}
		at, err := f.nodes.place(in.NodeId, base)
		if err != nil {
			return err
		}
		if err := f.enforcer.Link(name, at.path, n.kind); err != nil {
			return err
		}
		f.nodes.attach(at.link, n)
		_, err = f.lookUp(at, out)
		return err
	})
}
