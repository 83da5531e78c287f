// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * O_TMPFILE for virtio-fs, whose server has no request for it.
 *
 * The file is made under a random name and unlinked at once, so the host frees it however the VM ends.
 * The host cannot link such a file again. So linkat(2) has the host copy it, renames the copy into place,
 * and points the inode and its open files at the copy. The host sees only ordinary requests, and judges
 * them as it does any others. The directory is locked for as long as a random name exists in it.
 *
 * fuse_inode.mutex, which otherwise serves only directories, guards the list of open files.
 */
#include "fuse_i.h"

#include <linux/file.h>
#include <linux/pagemap.h>
#include <linux/posix_acl.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>
#include <linux/xattr.h>

/* The server does one thing at a time, so a long copy is made in parts. */
#define COPY_CHUNK SZ_16M

/* A file that has a random name. */
struct temp {
	struct inode *dir, *inode;
	struct fuse_entry_out entry;
	char name[32];
};

#define ARG(pointer) ((struct fuse_in_arg){ sizeof(*(pointer)), (pointer) })
#define NAME(string) ((struct fuse_in_arg){ strlen(string) + 1, (string) })
#define CALL(inode, opcode, out, out_size, ...)                              \
	({                                                                   \
		const struct fuse_in_arg list[] = { __VA_ARGS__ };           \
		call(inode, opcode, out, out_size, list, ARRAY_SIZE(list));  \
	})

static int call(struct inode *inode, u32 opcode, void *out, size_t out_size, const struct fuse_in_arg *in, int count)
{
	FUSE_ARGS(args);

	args.opcode = opcode;
	args.nodeid = get_node_id(inode);
	args.in_numargs = count;
	memcpy(args.in_args, in, count * sizeof(*in));
	args.out_numargs = out ? 1 : 0;
	args.out_args[0].size = out_size;
	args.out_args[0].value = out;
	return fuse_simple_idmap_request(&nop_mnt_idmap, get_fuse_mount(inode), &args);
}

static int remove_name(struct inode *dir, const char *name)
{
	fuse_dir_changed(dir);
	return CALL(dir, FUSE_UNLINK, NULL, 0, NAME(name));
}

static int make_temp(struct temp *temp, struct inode *dir, umode_t mode, umode_t umask)
{
	struct fuse_mknod_in in = { .mode = S_IFREG | (mode & S_IALLUGO), .umask = umask };
	struct fuse_entry_out *out = &temp->entry;
	int err;

	if (!get_fuse_conn(dir)->dont_mask)
		in.mode &= ~umask;
	temp->dir = dir;
	/* Not ".agentbox-": the guard would hold the file, and report it as a protected one. */
	snprintf(temp->name, sizeof(temp->name), ".tmpfile-%016llx", get_random_u64());
	err = CALL(dir, FUSE_MKNOD, out, sizeof(*out), ARG(&in), NAME(temp->name));
	if (err)
		return err;
	temp->inode = fuse_iget(dir->i_sb, out->nodeid, out->generation, &out->attr, ATTR_TIMEOUT(out), 0, 0);
	if (temp->inode)
		return 0;
	remove_name(dir, temp->name);
	return -ENOMEM;
}

/* Sets the link count, and disregards the attributes in replies that are under way. */
static void set_links(struct inode *inode, unsigned int count)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	spin_lock(&fi->lock);
	fi->attr_version = atomic64_inc_return(&get_fuse_conn(inode)->attr_version);
	set_nlink(inode, count);
	spin_unlock(&fi->lock);
	fuse_invalidate_attr(inode);
}

int virtio_fs_tmpfile(struct inode *dir, struct file *file, umode_t mode)
{
	struct temp temp = {};
	int err, removal;

	inode_lock_nested(dir, I_MUTEX_PARENT);
	err = make_temp(&temp, dir, mode, current_umask());
	if (!err) {
		INIT_LIST_HEAD(&get_fuse_inode(temp.inode)->tmpfile_files);
		set_bit(FUSE_I_TMPFILE, &get_fuse_inode(temp.inode)->state);
		d_mark_tmpfile(file, temp.inode);
		d_instantiate(file->f_path.dentry, temp.inode);
		file->f_flags &= ~O_TMPFILE; /* The server would pass it to open(2). */
		err = finish_open(file, file->f_path.dentry, NULL);
		file->f_flags |= O_TMPFILE;
		removal = remove_name(dir, temp.name);
		set_links(temp.inode, 0);
		err = err ?: removal;
	}
	inode_unlock(dir);
	return err;
}

int virtio_fs_tmpfile_open(struct inode *inode, struct file *file, int (*open)(struct inode *, struct file *))
{
	struct fuse_inode *fi = get_fuse_inode(inode);
	int err;

	mutex_lock(&fi->mutex);
	err = open(inode, file);
	if (!err) {
		struct fuse_file *ff = file->private_data;

		ff->tmpfile_access = file->f_flags & O_ACCMODE;
		list_add(&ff->tmpfile_entry, &fi->tmpfile_files);
	}
	mutex_unlock(&fi->mutex);
	return err;
}

void virtio_fs_tmpfile_release(struct inode *inode, struct fuse_file *ff)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	mutex_lock(&fi->mutex);
	list_del(&ff->tmpfile_entry);
	mutex_unlock(&fi->mutex);
}

static struct fuse_file *open_handle(struct inode *inode, unsigned int access)
{
	struct fuse_file *ff = fuse_file_open(get_fuse_mount(inode), get_node_id(inode), access | O_LARGEFILE, false);

	if (!IS_ERR(ff))
		ff->tmpfile_access = access;
	return ff;
}

static void close_handle(struct fuse_file *ff)
{
	if (!IS_ERR(ff))
		fuse_sync_release(NULL, ff, ff->tmpfile_access);
}

static int set_attributes(struct inode *inode, struct fuse_setattr_in in)
{
	struct fuse_attr_out out;

	return CALL(inode, FUSE_SETATTR, &out, sizeof(out), ARG(&in));
}

static loff_t seek(struct inode *inode, struct fuse_file *ff, loff_t offset, int whence)
{
	struct fuse_lseek_in in = { .fh = ff->fh, .offset = offset, .whence = whence };
	struct fuse_lseek_out out;
	int err = CALL(inode, FUSE_LSEEK, &out, sizeof(out), ARG(&in));

	return err ? err : (loff_t)out.offset;
}

/* Copies all but the holes. */
static int copy_extents(struct inode *inode, struct fuse_file *from, struct fuse_file *to)
{
	struct fuse_copy_file_range_in in = { .fh_in = from->fh, .nodeid_out = to->nodeid, .fh_out = to->fh };
	struct fuse_write_out out;
	loff_t at = 0, end;
	int err;

	while ((at = seek(inode, from, at, SEEK_DATA)) >= 0) {
		end = seek(inode, from, at, SEEK_HOLE);
		if (end <= at)
			return end < 0 ? end : -EIO;
		for (; at < end; at += out.size) {
			if (fatal_signal_pending(current))
				return -EINTR;
			in.off_in = in.off_out = at;
			in.len = min_t(loff_t, end - at, COPY_CHUNK);
			err = CALL(inode, FUSE_COPY_FILE_RANGE, &out, sizeof(out), ARG(&in));
			if (err || !out.size)
				return err ?: -EIO;
		}
	}
	return at == -ENXIO ? 0 : at;
}

static int copy_content(struct inode *inode, struct inode *copy, u64 size)
{
	struct fuse_file *from = open_handle(inode, O_RDONLY), *to = open_handle(copy, O_WRONLY);
	int err = PTR_ERR_OR_ZERO(from) ?: PTR_ERR_OR_ZERO(to);

	err = err ?: copy_extents(inode, from, to);
	err = err ?: set_attributes(copy, (struct fuse_setattr_in){ .valid = FATTR_SIZE | FATTR_FH, .fh = to->fh, .size = size });
	/* The program may have synced the file, and counts on its name not reaching the disk before its content. */
	if (!err && test_bit(FUSE_I_SYNCED, &get_fuse_inode(inode)->state)) {
		struct fuse_fsync_in in = { .fh = to->fh };

		err = CALL(copy, FUSE_FSYNC, NULL, 0, ARG(&in));
	}
	close_handle(from);
	close_handle(to);
	return err;
}

static int copy_xattrs(struct dentry *dentry, struct inode *copy)
{
	char *names = kvmalloc(XATTR_LIST_MAX + XATTR_SIZE_MAX, GFP_KERNEL), *name, *value;
	ssize_t length, size;
	int err;

	if (!names)
		return -ENOMEM;
	value = names + XATTR_LIST_MAX;
	/* A link inherits nothing from its directory. */
	err = fuse_removexattr(copy, XATTR_NAME_POSIX_ACL_ACCESS);
	if (err == -ENODATA || err == -EOPNOTSUPP)
		err = 0;
	length = fuse_listxattr(dentry, names, XATTR_LIST_MAX);
	if (length < 0 && length != -EOPNOTSUPP)
		err = length;
	for (name = names; !err && name - names < length; name += strlen(name) + 1) {
		/* The host's security module has labelled the copy itself. */
		if (strstarts(name, XATTR_SECURITY_PREFIX) && strcmp(name, XATTR_NAME_CAPS))
			continue;
		size = fuse_getxattr(d_inode(dentry), name, value, XATTR_SIZE_MAX);
		err = size < 0 ? size : fuse_setxattr(copy, name, value, size, 0, 0);
	}
	kvfree(names);
	return err;
}

/* The order matters: writing and changing the owner both take privileges from a file. */
static int copy_file(struct dentry *dentry, struct temp *copy)
{
	struct fuse_getattr_in in = {};
	struct fuse_attr_out out;
	struct fuse_attr *attr = &out.attr;
	int err = CALL(d_inode(dentry), FUSE_GETATTR, &out, sizeof(out), ARG(&in));

	err = err ?: copy_content(d_inode(dentry), copy->inode, attr->size);
	if (!err && (attr->uid != copy->entry.attr.uid || attr->gid != copy->entry.attr.gid))
		err = set_attributes(copy->inode, (struct fuse_setattr_in){ .valid = FATTR_UID | FATTR_GID, .uid = attr->uid, .gid = attr->gid });
	err = err ?: copy_xattrs(dentry, copy->inode);
	return err ?: set_attributes(copy->inode, (struct fuse_setattr_in){
		.valid = FATTR_MODE | FATTR_ATIME | FATTR_MTIME, .mode = attr->mode,
		.atime = attr->atime, .atimensec = attr->atimensec, .mtime = attr->mtime, .mtimensec = attr->mtimensec,
	});
}

static int rename_temp(struct temp *temp, const char *name)
{
	struct fuse_rename2_in in = { .newdir = get_node_id(temp->dir), .flags = RENAME_NOREPLACE };
	int err = CALL(temp->dir, FUSE_RENAME2, NULL, 0, ARG(&in), NAME(temp->name), NAME(name));

	if (err != -EINVAL)
		return err;
	/* Network file systems lack the flag. The name was free a moment ago, and the directory is locked. */
	in.flags = 0;
	return CALL(temp->dir, FUSE_RENAME2, NULL, 0, ARG(&in), NAME(temp->name), NAME(name));
}

/* Has two inodes stand for each other's files. The second can no longer be looked up. */
static void exchange_nodes(struct inode *inode, struct inode *copy)
{
	struct fuse_inode *ours = get_fuse_inode(inode), *theirs = get_fuse_inode(copy);

	remove_inode_hash(inode);
	remove_inode_hash(copy);
	spin_lock(&ours->lock);
	swap(ours->nodeid, theirs->nodeid);
	swap(ours->nlookup, theirs->nlookup);
	swap(inode->i_generation, copy->i_generation);
	spin_unlock(&ours->lock);
	__insert_inode_hash(inode, ours->nodeid);
}

/* Points an inode and all its open files at the copy, or fails and changes nothing. */
static int switch_to(struct inode *inode, struct inode *copy)
{
	struct fuse_inode *fi = get_fuse_inode(inode);
	struct fuse_file *ff, *other, *next;
	LIST_HEAD(others);
	int err = 0;

	list_for_each_entry(ff, &fi->tmpfile_files, tmpfile_entry) {
		other = open_handle(copy, ff->tmpfile_access);
		err = PTR_ERR_OR_ZERO(other);
		if (err)
			goto close;
		list_add_tail(&other->tmpfile_entry, &others);
	}
	other = list_first_entry(&others, struct fuse_file, tmpfile_entry);
	list_for_each_entry(ff, &fi->tmpfile_files, tmpfile_entry) {
		swap(ff->fh, other->fh);
		swap(ff->nodeid, other->nodeid);
		other = list_next_entry(other, tmpfile_entry);
	}
	exchange_nodes(inode, copy);
	/* The inode keeps its number, so the first file stays, empty, lest the host give that number to another. */
	fi->tmpfile_origin = igrab(copy);
	set_attributes(copy, (struct fuse_setattr_in){ .valid = FATTR_SIZE });
close:
	list_for_each_entry_safe(other, next, &others, tmpfile_entry)
		close_handle(other);
	return err;
}

static int link_copy(struct dentry *old, struct inode *dir, struct dentry *new)
{
	struct inode *inode = d_inode(old);
	const char *name = new->d_name.name;
	struct temp copy = {};
	int err = make_temp(&copy, dir, 0600, 0);

	if (err)
		return err;
	err = copy_file(old, &copy) ?: rename_temp(&copy, name);
	if (err)
		name = copy.name;
	/* The copy is opened under its last name, by which the host decides where writes to it go. */
	err = err ?: switch_to(inode, copy.inode);
	if (err)
		remove_name(dir, name);
	iput(copy.inode);
	if (err)
		return err;

	set_links(inode, 1);
	fuse_dir_changed(dir);
	ihold(inode);
	d_drop(new);
	d_add(new, inode);
	fuse_change_entry_timeout(new, &copy.entry);
	return 0;
}

/* The caller has locked the directory and the inode, so nothing is being written but through a mapping. */
int virtio_fs_tmpfile_link(struct dentry *old, struct inode *dir, struct dentry *new)
{
	struct inode *inode = d_inode(old);
	struct fuse_inode *fi = get_fuse_inode(inode);
	int err;

	mutex_lock(&fi->mutex);
	/* With the page cache empty and locked, reads and page faults wait as well. */
	filemap_invalidate_lock(inode->i_mapping);
	err = filemap_write_and_wait(inode->i_mapping) ?: invalidate_inode_pages2(inode->i_mapping);
	if (!err) {
		fuse_set_nowrite(inode); /* It waits for the pages that are on their way. */
		fuse_release_nowrite(inode);
		err = link_copy(old, dir, new);
	}
	filemap_invalidate_unlock(inode->i_mapping);
	mutex_unlock(&fi->mutex);
	return err;
}
