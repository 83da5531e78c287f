// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Spares the requests to open, flush and release a file that is only read from the cache.
 *
 * Such a file gets its handle when a request first needs one. virtiofsd has a descriptor for each inode that the guest
 * knows, so it can open the file even after that has been removed. A guard cannot. There, an open is lazy only if all of
 * the file is cached, and the file gets a handle before the guest removes it, or once it has been open for a moment.
 * All get one before the VM is saved, since the host goes by its handles to tell whether a removed file is still needed.
 */
#include "fuse_i.h"

#include <linux/file.h>
#include <linux/pagemap.h>

#define HANDLE_DELAY (HZ / 4)
/* The server answers EBADF to it. */
#define NO_HANDLE U64_MAX

/* The lazily opened files of guarded mounts, oldest first, and those of others. None is closed while the lock is held. */
static LIST_HEAD(due_files);
static LIST_HEAD(other_files);
static DEFINE_MUTEX(files_lock);

static void open_due_files(struct work_struct *work);
static DECLARE_DELAYED_WORK(due_work, open_due_files);

/* The caller has found that the file's pages are to be kept. */
bool virtio_fs_may_open_lazily(struct inode *inode, struct file *file)
{
	if (file->f_flags & (O_TRUNC | O_DIRECT) || mount_is(inode, MOUNT_LOGS_OPENS) ||
	    test_bit(FUSE_I_TMPFILE, &get_fuse_inode(inode)->state))
		return false;
	return !mount_is(inode, MOUNT_GUARDED) || inode->i_mapping->nrpages >= DIV_ROUND_UP(i_size_read(inode), PAGE_SIZE);
}

int virtio_fs_open_lazily(struct inode *inode, struct file *file)
{
	struct fuse_file *ff = fuse_file_alloc(get_fuse_mount(inode), true);

	if (!ff)
		return -ENOMEM;
	ff->fh = NO_HANDLE;
	ff->nodeid = get_node_id(inode);
	ff->open_flags = FOPEN_KEEP_CACHE | FOPEN_NOFLUSH;
	ff->cache.lazy = true;
	ff->cache.inode = inode;
	mutex_init(&ff->cache.lock);
	INIT_LIST_HEAD(&ff->cache.entry);
	atomic_inc(&inode_cache_of(inode)->lazy_files);
	if (S_ISREG(inode->i_mode)) {
		bool guarded = mount_is(inode, MOUNT_GUARDED);

		ff->cache.deadline = jiffies + HANDLE_DELAY;
		mutex_lock(&files_lock);
		list_add_tail(&ff->cache.entry, guarded ? &due_files : &other_files);
		mutex_unlock(&files_lock);
		if (guarded)
			schedule_delayed_work(&due_work, HANDLE_DELAY);
	}
	file->private_data = ff;
	return 0;
}

/* Returns an open file's handle. If it cannot get one, the request for which it is needed fails. */
u64 virtio_fs_handle(struct fuse_file *ff)
{
	struct fuse_open_out out;

	if (!smp_load_acquire(&ff->cache.lazy))
		return ff->fh;
	mutex_lock(&ff->cache.lock);
	if (ff->cache.lazy && !fuse_send_open(ff->fm, ff->nodeid, O_RDONLY | O_LARGEFILE,
					      S_ISDIR(ff->cache.inode->i_mode) ? FUSE_OPENDIR : FUSE_OPEN, &out)) {
		ff->fh = out.fh;
		smp_store_release(&ff->cache.lazy, false);
		atomic_dec(&inode_cache_of(ff->cache.inode)->lazy_files);
	}
	mutex_unlock(&ff->cache.lock);
	return ff->fh;
}

static void open_due_files(struct work_struct *work)
{
	struct fuse_file *ff;

	mutex_lock(&files_lock);
	while ((ff = list_first_entry_or_null(&due_files, struct fuse_file, cache.entry))) {
		long left = ff->cache.deadline - jiffies;

		if (left > 0) {
			schedule_delayed_work(&due_work, left);
			break;
		}
		list_del_init(&ff->cache.entry);
		virtio_fs_handle(ff);
	}
	mutex_unlock(&files_lock);
}

/* Precedes a request that takes a name from a file. */
void virtio_fs_before_removal(struct inode *inode)
{
	struct fuse_file *ff;

	if (!inode || !atomic_read(&inode_cache_of(inode)->lazy_files))
		return;
	mutex_lock(&files_lock);
	list_for_each_entry(ff, &due_files, cache.entry)
		if (ff->cache.inode == inode)
			virtio_fs_handle(ff);
	mutex_unlock(&files_lock);
}

void virtio_fs_open_all(void)
{
	struct fuse_file *ff;

	mutex_lock(&files_lock);
	list_for_each_entry(ff, &due_files, cache.entry)
		virtio_fs_handle(ff);
	list_for_each_entry(ff, &other_files, cache.entry)
		virtio_fs_handle(ff);
	mutex_unlock(&files_lock);
}

/* Precedes the release of any file. */
void virtio_fs_closing(struct fuse_file *ff)
{
	if (ff->cache.inode && S_ISREG(ff->cache.inode->i_mode)) {
		mutex_lock(&files_lock);
		list_del(&ff->cache.entry);
		mutex_unlock(&files_lock);
	}
	if (ff->cache.lazy)
		atomic_dec(&inode_cache_of(ff->cache.inode)->lazy_files);
	virtio_fs_put_listing(ff->cache.listing);
}

/*
 * All writes have reached the host by the time of a close, and a file system that can be watched has no error left to
 * report. But a guard judges a held file when that is closed. The release does for the last close.
 */
bool virtio_fs_needs_flush(struct file *file)
{
	struct fuse_file *ff = file->private_data;
	struct inode *inode = file_inode(file);

	if (!mount_is(inode, MOUNT_WATCHED))
		return true;
	return mount_is(inode, MOUNT_GUARDED) && file_count(file) > 1 && xchg(&ff->cache.written, false);
}

/*
 * Decides whether the last close waits for the release. It must if a guard writes the file through only then, since a
 * program that has ended has had its effect on the host. Those are git's files, and some whose names start with a dot.
 */
void virtio_fs_plan_release(struct file *file)
{
	struct fuse_file *ff = file->private_data;
	struct inode *inode = file_inode(file);
	struct dentry *entry = file->f_path.dentry;
	struct fuse_conn *fc = ff->fm->fc;
	bool judged = false;

	if (mount_is(inode, MOUNT_GUARDED) && (file->f_mode & FMODE_WRITE)) {
		spin_lock(&entry->d_lock);
		judged = entry->d_name.name[0] == '.' || inode_cache_of(inode)->git != GIT_NONE || !virtio_fs_attrs_last(inode);
		spin_unlock(&entry->d_lock);
	}
	/* If it had to queue, later requests would overtake it. */
	ff->cache.release_later = mount_is(inode, MOUNT_WATCHED) && !judged && READ_ONCE(fc->num_background) < fc->max_background / 2;
}

static void free_release(struct fuse_mount *fm, struct fuse_args *args, int error)
{
	kfree(container_of(args, struct fuse_release_args, args));
}

/* Says that to end a request takes no lock that a task in the middle of another could hold. */
bool virtio_fs_ends_anywhere(const struct fuse_args *args)
{
	return !args->end || args->end == free_release;
}

/* The file's mount can be gone before the answer comes. So this keeps no inode, and goes by the share's own mount. */
void virtio_fs_release_later(struct fuse_mount *fm, struct fuse_release_args *ra)
{
	struct fuse_mount *share = list_first_entry(&fm->fc->mounts, struct fuse_mount, fc_entry);
	struct inode *inode = ra->inode;

	ra->args.end = free_release;
	if (fuse_simple_background(share, &ra->args, GFP_KERNEL | __GFP_NOFAIL))
		kfree(ra);
	iput(inode);
}
