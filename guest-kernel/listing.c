// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Lists the directories of a watched mount.
 *
 * A directory is read from the host whole, and kept for as long as it is unchanged. Each reader stays with the listing
 * that it began on. FUSE's own cache would have it go on at the same position in a newer one, and a guard's positions
 * are only indexes, so entries would be missed.
 */
#include "fuse_i.h"

#include <linux/iversion.h>
#include <linux/pagemap.h>

#define REPLY_ORDER PAGE_ALLOC_COSTLY_ORDER
#define REPLY_SIZE (PAGE_SIZE << REPLY_ORDER)
/* Of a larger directory, the rest comes without attributes. */
#define MAX_LOOKUPS 4096

struct listing {
	refcount_t users;
	ktime_t as_of;
	/* The directory's i_version, which counts the guest's own changes. */
	u64 version;
	/* The entries are of the type struct fuse_dirent. */
	char *entries;
	size_t count, size, capacity;
};

void virtio_fs_put_listing(struct listing *listing)
{
	if (listing && refcount_dec_and_test(&listing->users)) {
		kvfree(listing->entries);
		kfree(listing);
	}
}

static int append(struct listing *listing, const struct fuse_dirent *entry)
{
	size_t size = FUSE_DIRENT_SIZE(entry);

	if (listing->size + size > listing->capacity) {
		size_t capacity = roundup_pow_of_two(listing->size + size + 128);
		char *entries = kvmalloc(capacity, GFP_KERNEL_ACCOUNT);

		if (!entries)
			return -ENOMEM;
		memcpy(entries, listing->entries, listing->size);
		kvfree(listing->entries);
		listing->entries = entries;
		listing->capacity = capacity;
	}
	memcpy(listing->entries + listing->size, entry, size);
	listing->size += size;
	listing->count++;
	return 0;
}

/* Adds the entries from *position on, and advances that. It returns zero at the end of the directory. */
static ssize_t read_more(struct file *file, struct fuse_file *handle, struct listing *listing, struct page *page,
			 u64 *position, bool plus)
{
	struct fuse_conn *fc = handle->fm->fc;
	u64 attr_version = fuse_get_attr_version(fc), evict_ctr = fuse_get_evict_ctr(fc);
	size_t header = plus ? offsetof(struct fuse_direntplus, dirent) : 0;
	struct fuse_read_in in = { .fh = handle->fh, .offset = *position, .size = REPLY_SIZE };
	struct fuse_page_desc desc = { .length = REPLY_SIZE };
	struct fuse_args_pages ap = {
		.args = {
			.opcode = plus ? FUSE_READDIRPLUS : FUSE_READDIR, .nodeid = handle->nodeid,
			.in_numargs = 1, .in_args[0] = { sizeof(in), &in },
			.out_numargs = 1, .out_args[0].size = REPLY_SIZE, .out_argvar = true, .out_pages = true,
		},
		.pages = &page, .descs = &desc, .num_pages = 1,
	};
	ssize_t size = fuse_simple_request(handle->fm, &ap.args), at = 0;
	int err = 0;

	while (at + (ssize_t)(header + FUSE_NAME_OFFSET) <= size) {
		struct fuse_direntplus *whole = page_address(page) + at;
		struct fuse_dirent *entry = page_address(page) + at + header;

		at += header + FUSE_DIRENT_SIZE(entry);
		if (!entry->namelen || entry->namelen > FUSE_NAME_MAX || at > size || memchr(entry->name, '/', entry->namelen))
			return -EIO;
		/* The host has counted a lookup of each, so this goes on after an error. */
		if (plus && fuse_direntplus_link(file, whole, attr_version, evict_ctr, listing->as_of))
			fuse_force_forget(file, whole->entry_out.nodeid);
		err = err ?: append(listing, entry);
		*position = entry->off;
	}
	return err ?: size < 0 ? size : at;
}

static int read_all(struct file *file, struct listing *listing)
{
	struct inode *dir = file_inode(file);
	struct inode_cache *c = inode_cache_of(dir);
	/* Whoever lists a directory mostly looks at what is in it next. */
	bool plus = get_fuse_conn(dir)->do_readdirplus && c->git == GIT_NONE && c->entries_as_of <= mount_cache_of(dir)->changed;
	struct page *page = alloc_pages(GFP_KERNEL | __GFP_COMP, REPLY_ORDER);
	struct fuse_file *handle;
	u64 position = 0;
	ssize_t result;

	if (!page)
		return -ENOMEM;
	handle = fuse_file_open(get_fuse_mount(dir), get_node_id(dir), O_RDONLY | O_DIRECTORY | O_LARGEFILE, true);
	result = PTR_ERR_OR_ZERO(handle);
	if (!result) {
		do
			result = read_more(file, handle, listing, page, &position, plus && listing->count < MAX_LOOKUPS);
		while (result > 0 && !fatal_signal_pending(current));
		fuse_file_release(dir, handle, O_RDONLY, NULL, true);
	}
	__free_pages(page, REPLY_ORDER);
	if (!result && plus)
		c->entries_as_of = listing->as_of;
	return result > 0 ? -EINTR : result;
}

/* The caller has the directory's lock, so the guest does not change it meanwhile. */
static struct listing *get_listing(struct file *file)
{
	struct inode *dir = file_inode(file);
	struct fuse_inode *fi = get_fuse_inode(dir);
	u64 version = inode_query_iversion(dir);
	struct listing *listing, *old;
	int err;

	spin_lock(&fi->lock);
	listing = fi->cache.listing;
	if (listing && listing->version == version && fi->cache.git == GIT_NONE && virtio_fs_is_current(dir, listing->as_of))
		refcount_inc(&listing->users);
	else
		listing = NULL;
	spin_unlock(&fi->lock);
	if (listing)
		return listing;

	listing = kzalloc(sizeof(*listing), GFP_KERNEL_ACCOUNT);
	if (!listing)
		return ERR_PTR(-ENOMEM);
	virtio_fs_check_path(file->f_path.dentry);
	refcount_set(&listing->users, 1);
	listing->version = version;
	listing->as_of = virtio_fs_as_of(dir);
	err = read_all(file, listing);
	if (err) {
		virtio_fs_put_listing(listing);
		return ERR_PTR(err);
	}
	refcount_inc(&listing->users);
	spin_lock(&fi->lock);
	old = fi->cache.listing;
	fi->cache.listing = listing;
	spin_unlock(&fi->lock);
	virtio_fs_put_listing(old);
	return listing;
}

/* A position is the index of an entry. */
int virtio_fs_readdir(struct file *file, struct dir_context *ctx)
{
	struct file_cache *reader = &((struct fuse_file *)file->private_data)->cache;

	if (!ctx->pos || !reader->listing) {
		struct listing *listing = get_listing(file);

		if (IS_ERR(listing))
			return PTR_ERR(listing);
		virtio_fs_put_listing(reader->listing);
		reader->listing = listing;
		reader->next = reader->offset = 0;
	}
	if (reader->next > ctx->pos)
		reader->next = reader->offset = 0;
	while (reader->offset < reader->listing->size) {
		struct fuse_dirent *entry = (void *)(reader->listing->entries + reader->offset);

		if (reader->next == ctx->pos) {
			if (!dir_emit(ctx, entry->name, entry->namelen, entry->ino, entry->type))
				break;
			ctx->pos++;
		}
		reader->next++;
		reader->offset += FUSE_DIRENT_SIZE(entry);
	}
	return 0;
}
