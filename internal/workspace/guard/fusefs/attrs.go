package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/overlay"
)

func fillAttr(a *fuse.Attr, n *node, info *beneath.Info) {
	mtime, ctime := n.times(info)
	*a = fuse.Attr{
		Ino: n.id, Size: info.Size, Blocks: info.Blocks, Blksize: info.Blksize, Mode: uint32(info.Mode), Nlink: info.Nlink,
		Owner: fuse.Owner{Uid: info.Uid, Gid: info.Gid}, Rdev: uint32(unix.Mkdev(info.Rdev_major, info.Rdev_minor)),
		Atime: uint64(info.Atime.Sec), Atimensec: info.Atime.Nsec, Mtime: uint64(mtime.Sec), Mtimensec: mtime.Nsec,
		Ctime: uint64(ctime.Sec), Ctimensec: ctime.Nsec,
	}
	if info.IsDir() {
		a.Nlink = min(a.Nlink, 1) // It cannot count what is held or hidden, and 1 tells `find` not to rely on it.
	}
}

func (f *FS) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return f.read(func() error { return f.getAttr(f.nodes.byID[in.NodeId], out) })
}

func (f *FS) getAttr(n *node, out *fuse.AttrOut) error {
	_, info, err := f.locate(n)
	if h, missing := f.handles.unlinked(n, false); err != nil && missing == nil {
		info, err = beneath.StatFD(h.FD)
	} else if err != nil && n.kind == unix.S_IFDIR {
		info.Mode, err = unix.S_IFDIR|0o755, nil // It has been removed, and may still be someone's working directory.
	}
	out.SetTimeout(cacheLife)
	fillAttr(&out.Attr, n, &info)
	return err
}

// inspect calls look with the node's file, which may be open only with O_PATH.
func (f *FS) inspect(n *node, look func(overlay.File) error) error {
	if name, _, err := f.locate(n); err == nil {
		return f.enforcer.Inspect(n.ref(name), look)
	}
	h, err := f.handles.unlinked(n, false)
	if err != nil {
		return err
	}
	return look(h.File)
}

// edit is inspect, for the file that a change may be made to. isWrite says whether it is worth reporting.
func (f *FS) edit(n *node, isWrite bool, change func(overlay.File) error) error {
	if name, _, err := f.locate(n); err == nil {
		return f.enforcer.Edit(n.ref(name), isWrite, change)
	}
	h, err := f.handles.unlinked(n, true)
	if err != nil {
		return err
	}
	return change(h.File)
}

func (f *FS) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	const edits = fuse.FATTR_MODE | fuse.FATTR_UID | fuse.FATTR_GID | fuse.FATTR_SIZE | fuse.FATTR_ATIME | fuse.FATTR_MTIME
	return f.write(func() error {
		n := f.nodes.byID[in.NodeId]
		if in.Valid&edits != 0 {
			err := f.edit(n, in.Valid&(fuse.FATTR_MODE|fuse.FATTR_SIZE) != 0, func(file overlay.File) error { return f.setAttr(file, in) })
			if err != nil {
				return err
			}
		}
		return f.getAttr(n, out)
	})
}

func (f *FS) setAttr(file overlay.File, in *fuse.SetAttrIn) (err error) {
	if size, ok := in.GetSize(); ok {
		if err := f.enforcer.Truncate(file, size); err != nil {
			return err
		}
	}
	uid, hasUID := in.GetUID()
	gid, hasGID := in.GetGID()
	if hasUID || hasGID { // One that is not given is -1.
		err = unix.Fchownat(file.FD, "", int(int32(uid)), int(int32(gid)), unix.AT_EMPTY_PATH)
	}
	if mode, ok := in.GetMode(); ok && err == nil {
		err = beneath.Chmod(file.FD, mode)
	}
	if in.Valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0 && err == nil {
		err = unix.UtimesNanoAt(unix.AT_FDCWD, beneath.ProcPath(file.FD), []unix.Timespec{
			timespec(in.Valid, fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
			timespec(in.Valid, fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
		}, 0)
	}
	return err
}

func timespec(valid, given, now uint32, seconds uint64, nanos uint32) unix.Timespec {
	switch {
	case valid&now != 0:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	case valid&given != 0:
		return unix.Timespec{Sec: int64(seconds), Nsec: int64(nanos)}
	}
	return unix.Timespec{Nsec: unix.UTIME_OMIT}
}
