// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Keeps what the host has said of a shared file for as long as the host reports no change to it.
 *
 * Each answer is stored with the time as of which it is known to be true: when it was asked for, less the age that the
 * host's answers can have. Each report of a change stores the time at which it came. An answer lasts if it is as of a
 * later time than every report that bears on it. So it does not matter in which order answers and reports arrive.
 * An answer that does not last has FUSE's usual timeout, as everything has in a mount that the host does not watch.
 *
 * Reports name paths. So nothing lasts of an inode unless its own path is known, which is "tracked" below.
 * git's refs, index and locks are never cached at all, nor is a missing name or a listing elsewhere in a repository.
 *
 * The agent writes the reports to /dev/host-cache.
 */
#include "fuse_i.h"

#include <linux/file.h>
#include <linux/magic.h>
#include <linux/miscdevice.h>
#include <linux/namei.h>
#include <linux/pagemap.h>
#include <linux/posix_acl.h>
#include <linux/sizes.h>
#include <linux/xattr.h>

/* What virtiofsd gives to all names and attributes. */
#define SERVER_TIMEOUT HZ
/* An answer can be old when it arrives, and must still be gone a second after the change. */
#define TIMEOUT_MARGIN (HZ / 5)

static bool is_tracked(struct inode *inode)
{
	struct inode_cache *c = inode_cache_of(inode);
	ktime_t as_of = READ_ONCE(c->path_as_of);
	struct dentry *root = READ_ONCE(inode->i_sb->s_root);

	if (!mount_is(inode, MOUNT_WATCHED))
		return false;
	return (as_of > READ_ONCE(c->moved) && as_of > READ_ONCE(mount_cache_of(inode)->changed)) ||
	       (root && inode == d_inode_rcu(root));
}

static bool is_unchanged_since(struct inode *inode, ktime_t as_of)
{
	return as_of > READ_ONCE(inode_cache_of(inode)->changed) && as_of > READ_ONCE(mount_cache_of(inode)->changed);
}

/* Returns the time to store with the answer to a request that is about to be sent. */
ktime_t virtio_fs_as_of(struct inode *inode)
{
	return mount_is(inode, MOUNT_WATCHED) ? ktime_get() - READ_ONCE(mount_cache_of(inode)->max_age) : 0;
}

bool virtio_fs_is_current(struct inode *inode, ktime_t as_of)
{
	return is_tracked(inode) && is_unchanged_since(inode, as_of);
}

bool virtio_fs_attrs_last(struct inode *inode)
{
	struct inode_cache *c = inode_cache_of(inode);

	/* A change through another name would be reported under that, if at all. */
	if (!S_ISDIR(inode->i_mode) && inode->i_nlink != 1 && !(inode->i_nlink && mount_is(inode, MOUNT_PRIVATE)))
		return false;
	return c->git != GIT_STATE && get_fuse_inode(inode)->i_time && virtio_fs_is_current(inode, READ_ONCE(c->attrs_as_of));
}

static bool has_passed(struct mount_cache *mount, u64 timeout)
{
	return timeout <= READ_ONCE(mount->void_timeout) ||
	       time_before64(timeout, get_jiffies_64() + (READ_ONCE(mount->flags) ? TIMEOUT_MARGIN : 0));
}

bool virtio_fs_attrs_expired(struct inode *inode)
{
	return has_passed(mount_cache_of(inode), get_fuse_inode(inode)->i_time) && !virtio_fs_attrs_last(inode);
}

/* This may be called in an RCU walk. */
bool virtio_fs_entry_expired(struct dentry *entry, u64 timeout)
{
	struct mount_cache *mount = &get_fuse_mount_super(entry->d_sb)->cache;
	struct inode *inode = d_inode_rcu(entry), *dir = d_inode_rcu(READ_ONCE(entry->d_parent));
	bool lasts;

	if (inode && !inode_cache_of(inode)->used)
		inode_cache_of(inode)->used = true;
	if (!timeout || !dir || !READ_ONCE(mount->flags))
		return has_passed(mount, timeout);
	lasts = is_unchanged_since(dir, READ_ONCE(entry->d_time));
	if (!inode)
		return !lasts || inode_cache_of(dir)->git != GIT_NONE;
	if (inode_cache_of(inode)->git == GIT_STATE)
		return true;
	return !(lasts && is_tracked(inode)) && has_passed(mount, timeout);
}

/*
 * Reports whether a name that was missing a moment ago can be created, or renamed to, without another lookup. The host
 * carries that out, and answers as it would have to the lookup.
 */
bool virtio_fs_may_take_name(struct dentry *entry, u64 timeout, unsigned int flags)
{
	struct mount_cache *mount = &get_fuse_mount_super(entry->d_sb)->cache;

	return flags & (LOOKUP_EXCL | LOOKUP_RENAME_TARGET) && !(flags & LOOKUP_REVAL) && READ_ONCE(mount->flags) && timeout &&
	       time_before64(get_jiffies_64(), timeout + SERVER_TIMEOUT / 10);
}

/* Looks a directory up again if it is not tracked. A process that works beneath it might never do so. */
void virtio_fs_check_path(struct dentry *dir)
{
	struct inode *inode = d_inode(dir);
	struct inode_cache *c = inode_cache_of(inode);
	bool repaired = true;

	if (!mount_is(inode, MOUNT_WATCHED) || is_tracked(inode) || time_before64(get_jiffies_64(), c->next_check))
		return;
	c->next_check = get_jiffies_64() + SERVER_TIMEOUT / 4;
	while (repaired && !is_tracked(inode)) {
		struct dentry *top = dget(dir), *parent;

		while (parent = dget_parent(top), parent != top && !is_tracked(d_inode(parent))) {
			dput(top);
			top = parent;
		}
		repaired = parent != top && !d_unhashed(top) && top->d_op->d_revalidate(top, LOOKUP_REVAL) > 0 &&
			   is_tracked(d_inode(top));
		dput(parent);
		dput(top);
	}
}

static void drop_pages_if_changed(struct inode *inode)
{
	struct inode_cache *c = inode_cache_of(inode);
	ktime_t now;

	if (is_unchanged_since(inode, READ_ONCE(c->pages_as_of)))
		return;
	now = ktime_get();
	if (!invalidate_inode_pages2(inode->i_mapping))
		WRITE_ONCE(c->pages_as_of, now);
}

/* Pages go only here, once the file is known to be there still. One that is open must stay readable. */
void virtio_fs_got_attrs(struct inode *inode, ktime_t as_of)
{
	if (!mount_is(inode, MOUNT_WATCHED))
		return;
	if (!virtio_fs_attrs_last(inode)) {
		forget_all_cached_acls(inode);
		virtio_fs_forget_xattrs(inode);
	}
	drop_pages_if_changed(inode);
	WRITE_ONCE(inode_cache_of(inode)->attrs_as_of, as_of);
}

static bool is_named(struct dentry *entry, const char *name)
{
	bool same;

	spin_lock(&entry->d_lock);
	same = !strcmp(entry->d_name.name, name);
	spin_unlock(&entry->d_lock);
	return same;
}

static enum git_part git_part_of(enum git_part above, struct dentry *entry)
{
	static const char *const state_dirs[] = {
		"refs", "logs", "reftable", "worktrees", "rebase-merge", "rebase-apply", "sequencer",
	};

	if (above == GIT_STATE || above == GIT_OBJECTS)
		return above;
	if (!d_is_dir(entry))
		return above == GIT_DIR || is_named(entry, ".git") ? GIT_STATE : GIT_NONE;
	if (above == GIT_DIR) {
		for (int i = 0; i < ARRAY_SIZE(state_dirs); i++)
			if (is_named(entry, state_dirs[i]))
				return GIT_STATE;
		if (is_named(entry, "objects"))
			return GIT_OBJECTS;
	}
	return inode_cache_of(d_inode(entry))->git == GIT_DIR || is_named(entry, ".git") ? GIT_DIR : GIT_NONE;
}

static void classify(struct dentry *parent, struct dentry *entry)
{
	struct inode_cache *dir = inode_cache_of(d_inode(parent));

	/* A git directory of another name is known by its HEAD, which git reads before all else. */
	if (dir->git == GIT_NONE && d_is_reg(entry) && is_named(entry, "HEAD")) {
		dir->git = GIT_DIR;
		WRITE_ONCE(dir->changed, ktime_get());
		shrink_dcache_parent(parent);
	}
	inode_cache_of(d_inode(entry))->git = git_part_of(dir->git, entry);
}

/* Follows each answer about a name. is_new says that the dentry could not be found until now. */
void virtio_fs_got_entry(struct dentry *parent, struct dentry *entry, ktime_t as_of, bool is_new)
{
	struct inode *dir = d_inode(parent), *inode = d_inode(entry);
	ktime_t path_as_of, dir_changed;
	struct inode_cache *c;

	if (!mount_is(dir, MOUNT_WATCHED))
		return;
	path_as_of = is_tracked(dir) ? as_of : 0;
	if (inode) {
		c = inode_cache_of(inode);
		if (!mount_is(dir, MOUNT_PRIVATE))
			classify(parent, entry);
		/* A report that was meant for it has then stopped at the directory. This pairs with invalidate_path(). */
		smp_mb();
		dir_changed = READ_ONCE(inode_cache_of(dir)->changed);
		if (is_new) {
			spin_lock(&get_fuse_inode(inode)->lock);
			c->changed = max(c->changed, dir_changed);
			c->moved = max(c->moved, dir_changed);
			spin_unlock(&get_fuse_inode(inode)->lock);
		}
		virtio_fs_got_attrs(inode, as_of);
		WRITE_ONCE(c->path_as_of, path_as_of);
	}
	WRITE_ONCE(entry->d_time, path_as_of);
}

/* The extended attributes that the kernel and `ls` ask for all the time, and that few files have. */
static const char *const common_xattrs[] = {
	XATTR_NAME_CAPS, XATTR_NAME_SELINUX, XATTR_NAME_POSIX_ACL_ACCESS, XATTR_NAME_POSIX_ACL_DEFAULT,
};

static u32 xattr_bit(const char *name)
{
	int i = match_string(common_xattrs, ARRAY_SIZE(common_xattrs), name);

	return i < 0 ? 0 : BIT(i);
}

/* Follows a request that has made a name, and whose answer therefore came from no cache. The directory is locked. */
void virtio_fs_made_entry(struct dentry *entry, ktime_t as_of, bool is_empty)
{
	struct inode *inode = d_inode(entry);
	struct inode_cache *c = inode_cache_of(inode);

	if (!as_of)
		return;
	as_of += READ_ONCE(mount_cache_of(inode)->max_age);
	virtio_fs_got_entry(entry->d_parent, entry, as_of, true);
	if (is_empty) {
		c->entries_as_of = as_of;
		c->new_until = get_jiffies_64() + SERVER_TIMEOUT / 2;
		virtio_fs_note_absent_xattr(inode, XATTR_NAME_CAPS, READ_ONCE(c->xattrs_version));
	}
}

static void invalidate_inode(struct inode *inode, bool moved)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	spin_lock(&fi->lock);
	/* The attributes in replies that are under way are disregarded. */
	fi->attr_version = atomic64_inc_return(&get_fuse_conn(inode)->attr_version);
	fi->cache.changed = ktime_get();
	if (moved)
		fi->cache.moved = fi->cache.changed;
	spin_unlock(&fi->lock);
	fuse_invalidate_attr(inode);
}

static void invalidate_mount(struct mount_cache *mount)
{
	WRITE_ONCE(mount->void_timeout, get_jiffies_64() + SERVER_TIMEOUT);
	WRITE_ONCE(mount->changed, ktime_get());
}

/* Follows the news that a name may no longer lead to its inode. No report will find that, or what is beneath it. */
void virtio_fs_lost_name(struct dentry *entry)
{
	struct inode *inode = d_inode(entry);

	if (!inode || !mount_is(inode, MOUNT_WATCHED))
		return;
	invalidate_inode(inode, true);
	if (d_is_dir(entry)) {
		shrink_dcache_parent(entry);
		if (!hlist_empty(&entry->d_children)) /* They are in use. */
			invalidate_mount(mount_cache_of(inode));
	}
}

/* Follows the guest's own rename. A report that is on its way has the old name, and will miss. */
void virtio_fs_renamed(struct dentry *entry, int err)
{
	if (!mount_is(d_inode(entry), MOUNT_WATCHED))
		return;
	/* An object's content follows from its name. */
	if (!err && d_is_reg(entry) && inode_cache_of(d_inode(entry))->git == GIT_OBJECTS)
		return;
	if (!err) {
		/* The next lookup also finds out whether it has become part of a repository. */
		fuse_invalidate_entry_cache(entry);
		invalidate_inode(d_inode(entry), true);
	} else if (d_is_dir(entry) && err != -EEXIST && err != -ENOTEMPTY && mount_is(d_inode(entry), MOUNT_GUARDED)) {
		invalidate_mount(mount_cache_of(d_inode(entry))); /* A guard may move a directory entry by entry. */
	}
}

/* Reports whether a file's pages outlast an open. Otherwise the open goes to the host, and drops them. */
bool virtio_fs_keeps_pages(struct inode *inode, struct file *file)
{
	struct inode_cache *c = inode_cache_of(inode);

	if (!is_tracked(inode) || c->git == GIT_STATE)
		return false;
	/* Databases open their files for writing, and the host reports no write through a mapping until it ends. */
	if (file->f_mode & FMODE_WRITE) {
		fuse_invalidate_attr_mask(inode, FUSE_STATX_MODSIZE);
		return false;
	}
	if (!virtio_fs_attrs_last(inode) && inode->i_mapping->nrpages && fuse_update_attributes(inode, NULL, STATX_SIZE))
		return false;
	if (virtio_fs_attrs_last(inode))
		return is_unchanged_since(inode, READ_ONCE(c->pages_as_of));
	/* With several names, its ctime tells. That cannot tell two changes apart if they were close together. */
	if (inode->i_nlink > 1 && inode_get_ctime_sec(inode) + 2 < ktime_get_real_seconds())
		return is_unchanged_since(inode, READ_ONCE(c->pages_as_of));
	if (inode->i_nlink > 1)
		WRITE_ONCE(c->pages_as_of, 0);
	return false;
}

/* Archivers give each file that they have just made the owner and mode that it often has already. */
bool virtio_fs_changes_nothing(struct inode *inode, const struct iattr *attr)
{
	return !(attr->ia_valid & ~(ATTR_UID | ATTR_GID | ATTR_MODE | ATTR_CTIME)) &&
	       time_before64(get_jiffies_64(), inode_cache_of(inode)->new_until) && virtio_fs_attrs_last(inode) &&
	       !(READ_ONCE(get_fuse_inode(inode)->inval_mask) & (STATX_MODE | STATX_UID | STATX_GID)) &&
	       !(inode->i_mode & (S_ISUID | S_ISGID)) &&
	       (!(attr->ia_valid & ATTR_UID) || uid_eq(attr->ia_uid, inode->i_uid)) &&
	       (!(attr->ia_valid & ATTR_GID) || gid_eq(attr->ia_gid, inode->i_gid)) &&
	       (!(attr->ia_valid & ATTR_MODE) || attr->ia_mode == inode->i_mode);
}

/* If the host has to be asked, version is for virtio_fs_note_absent_xattr(). */
bool virtio_fs_lacks_xattr(struct inode *inode, const char *name, u32 *version)
{
	struct inode_cache *c = inode_cache_of(inode);

	*version = READ_ONCE(c->xattrs_version);
	if (mount_is(inode, MOUNT_GUARDED) && strstarts(name, XATTR_SECURITY_PREFIX))
		return true;
	return virtio_fs_attrs_last(inode) && (READ_ONCE(c->absent_xattrs) & xattr_bit(name));
}

void virtio_fs_note_absent_xattr(struct inode *inode, const char *name, u32 version)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	spin_lock(&fi->lock);
	if (fi->cache.xattrs_version == version)
		fi->cache.absent_xattrs |= xattr_bit(name);
	spin_unlock(&fi->lock);
}

void virtio_fs_forget_xattrs(struct inode *inode)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	spin_lock(&fi->lock);
	fi->cache.xattrs_version++;
	fi->cache.absent_xattrs = 0;
	spin_unlock(&fi->lock);
}

/* Returns a cached entry whether or not it is valid. It never asks the host. */
static struct dentry *cached_child(struct dentry *dir, const char *name)
{
	struct qstr key = QSTR_INIT(name, strlen(name));
	struct dentry *child = d_hash_and_lookup(dir, &key);

	return IS_ERR(child) ? NULL : child;
}

/*
 * "a/b" says that the name, or its file, has changed. "a/b/" adds all that is beneath it. "a/b/." says only that the
 * directory may have other entries than it had.
 */
static void invalidate_path(struct dentry *root, char *path)
{
	struct dentry *dir = dget(root), *child;
	char *name;

	while (name = strsep(&path, "/"), path && *path && (child = cached_child(dir, name))) {
		if (!d_is_dir(child)) {
			dput(child);
			break;
		}
		dput(dir);
		dir = child;
	}
	invalidate_inode(d_inode(dir), false);
	smp_mb();
	child = cached_child(dir, name);
	if (child) {
		fuse_invalidate_entry_cache(child);
		if (path)
			virtio_fs_lost_name(child);
		else if (d_is_positive(child))
			invalidate_inode(d_inode(child), true);
		dput(child);
	}
	dput(dir);
}

/* Each write to the device starts with this. */
struct report {
	/* A descriptor of the top of a mount. That of the share stands for all in it. */
	__s32 mount;
	__u32 kind;
	__u32 flags, max_age_ms;
};

enum {
	/* Anything may have changed, and the mount has these flags from now on. */
	REPORT_FLAGS,
	/* Anything may have changed. */
	REPORT_ALL,
	/* Paths follow, each with a NUL at its end. */
	REPORT_PATHS,
	/* The VM is about to be saved. */
	REPORT_SAVING,
};

static void reset_mount(struct mount_cache *mount, const struct report *report)
{
	if (report->kind == REPORT_ALL && !mount->flags)
		return;
	invalidate_mount(mount);
	if (report->kind == REPORT_FLAGS) {
		WRITE_ONCE(mount->max_age, ms_to_ktime(report->max_age_ms));
		smp_store_release(&mount->flags, report->flags);
	}
}

static void apply_report(struct dentry *top, const struct report *report, char *paths, const char *end)
{
	struct fuse_mount *fm = get_fuse_mount_super(top->d_sb);

	if (report->kind == REPORT_SAVING) {
		virtio_fs_open_all();
	} else if (report->kind == REPORT_PATHS) {
		for (char *next; paths < end; paths = next) {
			next = paths + strlen(paths) + 1;
			invalidate_path(top, paths);
			cond_resched();
		}
	} else if (get_node_id(d_inode(top)) == FUSE_ROOT_ID) {
		struct fuse_conn *fc = fm->fc;

		down_read(&fc->killsb);
		list_for_each_entry(fm, &fc->mounts, fc_entry)
			reset_mount(&fm->cache, report);
		up_read(&fc->killsb);
	} else {
		reset_mount(&fm->cache, report);
	}
}

static ssize_t host_cache_write(struct file *file, const char __user *data, size_t size, loff_t *pos)
{
	struct report *report;
	struct dentry *top;
	struct file *mount;
	ssize_t result = size;

	if (size < sizeof(*report) || size > SZ_4M)
		return -EINVAL;
	report = kvzalloc(size + 1, GFP_KERNEL);
	if (!report)
		return -ENOMEM;
	if (copy_from_user(report, data, size)) {
		result = -EFAULT;
	} else if (!(mount = fget_raw(report->mount))) {
		result = -EBADF;
	} else {
		top = mount->f_path.dentry;
		if (top->d_sb->s_magic != FUSE_SUPER_MAGIC || report->kind > REPORT_SAVING)
			result = -EINVAL;
		else if (top == top->d_sb->s_root) /* Otherwise it has not been mounted, and nothing of it is cached. */
			apply_report(top, report, (char *)(report + 1), (char *)report + size);
		fput(mount);
	}
	kvfree(report);
	return result;
}

static const struct file_operations host_cache_operations = {
	.write = host_cache_write,
};

static struct miscdevice host_cache_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "host-cache",
	.fops = &host_cache_operations,
};
builtin_misc_device(host_cache_device);
