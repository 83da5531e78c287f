// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * /dev/host-events tells the guest's watchers of a change that the host made to a shared file.
 *
 * virtio-fs carries no such events. User space could only imitate them by writing to the file, which
 * the host would see in turn, and which cannot stand for a creation or a removal.
 *
 * Each write is one event: a struct host_event, and then the name of an entry of that directory.
 * An event about a file's content is dropped unless the file has been looked up.
 */
#include "fuse_i.h"

#include <linux/file.h>
#include <linux/fsnotify.h>
#include <linux/magic.h>
#include <linux/miscdevice.h>
#include <linux/uaccess.h>

struct host_event {
	__s32 dir;  /* a descriptor */
	__u32 mask; /* as for inotify */
};

#define CONTENT_EVENTS (FS_MODIFY | FS_ATTRIB | FS_CLOSE_WRITE)
#define ENTRY_EVENTS (FS_CREATE | FS_DELETE | FS_MOVED_FROM | FS_MOVED_TO)

/* Tells the watchers of a file itself that it has lost its name. */
static void announce_loss(struct inode *inode, __u32 mask)
{
	if (mask & FS_MOVED_FROM) {
		fsnotify_inode(inode, FS_MOVE_SELF);
	} else if (mask & (FS_DELETE | FS_MOVED_TO)) {
		fsnotify_link_count(inode);
		fsnotify_inode(inode, FS_DELETE_SELF);
	}
}

static void announce(struct dentry *parent, struct qstr *name, __u32 mask)
{
	struct dentry *child = d_hash_and_lookup(parent, name);
	struct inode *dir = d_inode(parent), *inode = NULL;

	/* Whoever is woken must not be answered from the cache. */
	fuse_invalidate_attr(dir);
	if (!IS_ERR_OR_NULL(child)) {
		fuse_invalidate_entry_cache(child);
		inode = d_inode(child);
	}
	if (inode) {
		fuse_invalidate_attr(inode);
		announce_loss(inode, mask);
	}
	if (mask & ENTRY_EVENTS)
		fsnotify(mask, inode ?: dir, FSNOTIFY_EVENT_INODE, dir, name, NULL,
			 mask & FS_MOVE ? fsnotify_get_cookie() : 0);
	else if (inode)
		fsnotify(mask | FS_EVENT_ON_CHILD, inode, FSNOTIFY_EVENT_INODE, dir, name, inode, 0);
	if (!IS_ERR(child))
		dput(child);
}

static ssize_t host_events_write(struct file *file, const char __user *data, size_t size, loff_t *pos)
{
	struct {
		struct host_event event;
		char name[NAME_MAX + 1];
	} in = {};
	struct dentry *parent;
	struct file *dir;
	ssize_t result = -ENOTDIR;

	if (size <= sizeof(in.event) || size > sizeof(in.event) + NAME_MAX)
		return -EINVAL;
	if (copy_from_user(&in, data, size))
		return -EFAULT;
	if (in.event.mask & ~(CONTENT_EVENTS | ENTRY_EVENTS | FS_ISDIR))
		return -EINVAL;
	dir = fget_raw(in.event.dir);
	if (!dir)
		return -EBADF;
	parent = dir->f_path.dentry;
	if (d_is_dir(parent) && parent->d_sb->s_magic == FUSE_SUPER_MAGIC) {
		struct qstr name = QSTR_INIT(in.name, strlen(in.name));

		announce(parent, &name, in.event.mask);
		result = size;
	}
	fput(dir);
	return result;
}

static const struct file_operations host_events_operations = {
	.write = host_events_write,
};

static struct miscdevice host_events_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "host-events",
	.fops = &host_events_operations,
};
builtin_misc_device(host_events_device);
