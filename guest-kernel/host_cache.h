/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * What host_cache.c, lazy_open.c, listing.c, inode_limit.c, polling.c and request_counts.c add to FUSE's structures, and
 * the functions that the patches call. Times of the type ktime_t are monotonic, and zero is before all others.
 */
#ifndef _FS_FUSE_HOST_CACHE_H
#define _FS_FUSE_HOST_CACHE_H

struct fuse_args;
struct fuse_conn;
struct fuse_file;
struct fuse_mount;
struct fuse_release_args;
struct fuse_req;
struct listing;

/* What the host says of a mount. agent/filecache.go has the same numbers. */
enum {
	/* It reports every change but those that are made through this mount. Without this, no other is set. */
	MOUNT_WATCHED = 1 << 0,
	/* A guard serves it. That cannot open a file which has lost its name, and has few extended attributes. */
	MOUNT_GUARDED = 1 << 1,
	/* The host's own programs do not work in it: no git of theirs, and no hard link from elsewhere. */
	MOUNT_PRIVATE = 1 << 2,
	/* The host logs each open. */
	MOUNT_LOGS_OPENS = 1 << 3,
};

struct mount_cache {
	u32 flags;
	/* How old the host's answers can be. It has a cache of its own in front of a guard. */
	ktime_t max_age;
	/* When anything in the mount may last have changed, and the latest timeout that was given before that. */
	ktime_t changed;
	u64 void_timeout;
};

/* The parts of a repository. */
enum git_part { GIT_NONE, GIT_DIR, GIT_STATE, GIT_OBJECTS };

struct inode_cache {
	/* When it last changed, or an entry of it did; and when it may last have lost its name. */
	ktime_t changed, moved;
	/* As of when each of these is known: its path, attributes and pages, and the inodes of all of its entries. */
	ktime_t path_as_of, attrs_as_of, pages_as_of, entries_as_of;
	/* In jiffies: until when it counts as just made, and when its path may next be checked. */
	u64 new_until, next_check;
	/* A bit for each of common_xattrs that it is known to lack, and a count of the times that this was forgotten. */
	u32 absent_xattrs, xattrs_version;
	enum git_part git;
	struct listing *listing;
	atomic_t lazy_files;
	/* For inode_limit.c. */
	struct list_head lru;
	bool used;
};

struct file_cache {
	/* The host has not been told of this open, so there is no handle. The lock guards the change to false. */
	bool lazy;
	struct mutex lock;
	struct inode *inode;
	/* Its place in a list of lazily opened files, and when it is due to get a handle. */
	struct list_head entry;
	unsigned long deadline;
	/* It has been written to since the last flush. */
	bool written;
	/* Nobody need wait for its release. */
	bool release_later;
	/* A directory is read from this, of which the entry with the index next is at offset. */
	struct listing *listing;
	loff_t next;
	size_t offset;
};

/* host_cache.c */
ktime_t virtio_fs_as_of(struct inode *inode);
bool virtio_fs_is_current(struct inode *inode, ktime_t as_of);
bool virtio_fs_attrs_last(struct inode *inode);
bool virtio_fs_attrs_expired(struct inode *inode);
bool virtio_fs_entry_expired(struct dentry *entry, u64 timeout);
bool virtio_fs_may_take_name(struct dentry *entry, u64 timeout, unsigned int flags);
void virtio_fs_check_path(struct dentry *dir);
void virtio_fs_got_attrs(struct inode *inode, ktime_t as_of);
void virtio_fs_got_entry(struct dentry *parent, struct dentry *entry, ktime_t as_of, bool is_new);
void virtio_fs_made_entry(struct dentry *entry, ktime_t as_of, bool is_empty);
void virtio_fs_lost_name(struct dentry *entry);
void virtio_fs_renamed(struct dentry *entry, int err);
bool virtio_fs_keeps_pages(struct inode *inode, struct file *file);
bool virtio_fs_changes_nothing(struct inode *inode, const struct iattr *attr);
bool virtio_fs_lacks_xattr(struct inode *inode, const char *name, u32 *version);
void virtio_fs_note_absent_xattr(struct inode *inode, const char *name, u32 version);
void virtio_fs_forget_xattrs(struct inode *inode);

/* lazy_open.c */
bool virtio_fs_may_open_lazily(struct inode *inode, struct file *file);
int virtio_fs_open_lazily(struct inode *inode, struct file *file);
u64 virtio_fs_handle(struct fuse_file *ff);
void virtio_fs_before_removal(struct inode *inode);
void virtio_fs_open_all(void);
void virtio_fs_closing(struct fuse_file *ff);
bool virtio_fs_needs_flush(struct file *file);
void virtio_fs_plan_release(struct file *file);
void virtio_fs_release_later(struct fuse_mount *fm, struct fuse_release_args *ra);
bool virtio_fs_ends_anywhere(const struct fuse_args *args);

/* listing.c */
int virtio_fs_readdir(struct file *file, struct dir_context *ctx);
void virtio_fs_put_listing(struct listing *listing);

/* inode_limit.c, and what inode-limit.patch adds for it */
void virtio_fs_add_inode(struct inode *inode);
void virtio_fs_remove_inode(struct inode *inode);
void virtio_fs_count_files(struct fuse_mount *fm, int step);
long virtio_fs_forgets_in_flight(struct fuse_conn *fc);

/* polling.c, and what polling.patch adds for it */
void virtio_fs_poll(struct fuse_req *req);
bool virtio_fs_keep_polling(struct fuse_req *req, u64 deadline);
void virtio_fs_poll_queue(struct fuse_req *req, u64 deadline);

/* request_counts.c */
void virtio_fs_count_request(u32 opcode);

#define mount_cache_of(inode) (&get_fuse_mount(inode)->cache)
#define inode_cache_of(inode) (&get_fuse_inode(inode)->cache)
#define mount_is(inode, flag) (READ_ONCE(mount_cache_of(inode)->flags) & (flag))

#endif
