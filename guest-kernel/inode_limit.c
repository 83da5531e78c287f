// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * virtiofsd holds a descriptor for each inode of the share that the guest remembers and for each open file, and fails
 * when it has no more. Near that limit, this forgets the inodes that have gone unused for longest.
 *
 * The agent writes the limit to /sys/module/inode_limit/parameters/max.
 */
#include "fuse_i.h"

#include <linux/moduleparam.h>

static unsigned long max_descriptors = LONG_MAX;
module_param_named(max, max_descriptors, ulong, 0600);

static atomic_long_t descriptors;
/* All inodes of the share. One that has been used goes to the back when it comes to the front. */
static LIST_HEAD(inodes);
static DEFINE_SPINLOCK(inodes_lock);
static struct fuse_conn *share;
/* Inodes that are in use cannot be forgotten. They must not cause an attempt for each new one. */
static unsigned long next_attempt = INITIAL_JIFFIES;

static bool is_over(unsigned int sixteenths)
{
	return atomic_long_read(&descriptors) > (long)(max_descriptors / 16 * sixteenths);
}

static void forget_inodes(struct work_struct *work)
{
	/* No mount that is on the connection's list goes away while this is held. */
	down_read(&share->killsb);
	for (long turns = 2 * atomic_long_read(&descriptors); turns > 0 && is_over(13); turns--) {
		struct inode *inode = NULL;
		struct fuse_inode *fi;

		spin_lock(&inodes_lock);
		fi = list_first_entry_or_null(&inodes, struct fuse_inode, cache.lru);
		if (fi) {
			list_move_tail(&fi->cache.lru, &inodes);
			if (!xchg(&fi->cache.used, false) && !list_empty(&get_fuse_mount(&fi->inode)->fc_entry))
				inode = igrab(&fi->inode);
		}
		spin_unlock(&inodes_lock);
		if (inode) {
			d_prune_aliases(inode);
			iput(inode);
		}
		cond_resched();
	}
	up_read(&share->killsb);
	if (is_over(13))
		WRITE_ONCE(next_attempt, jiffies + HZ / 4);
}

static DECLARE_WORK(forget_work, forget_inodes);

/* A listing brings inodes faster than they are forgotten. The wait is bounded, since the caller may hold any lock. */
static void await_room(struct fuse_conn *fc)
{
	unsigned long deadline = jiffies + HZ;

	while (time_before(jiffies, deadline)) {
		long unheard = virtio_fs_forgets_in_flight(fc);

		if (atomic_long_read(&descriptors) + unheard <= (long)(max_descriptors / 16 * 15))
			return;
		if (!unheard && (!work_busy(&forget_work) || current_work() == &forget_work))
			return;
		schedule_timeout_uninterruptible(1);
	}
}

/* It can sleep if the step is positive. */
static void count(struct fuse_conn *fc, int step)
{
	atomic_long_add(step, &descriptors);
	if (step < 0)
		return;
	if (is_over(14) && time_after_eq(jiffies, READ_ONCE(next_attempt))) {
		share = fc; /* There is one, and it is never unmounted. */
		queue_work(system_highpri_wq, &forget_work);
	}
	await_room(fc);
}

void virtio_fs_count_files(struct fuse_mount *fm, int step)
{
	if (fuse_is_virtio_fs(fm->fc))
		count(fm->fc, step);
}

void virtio_fs_add_inode(struct inode *inode)
{
	if (!fuse_is_virtio_fs(get_fuse_conn(inode)))
		return;
	spin_lock(&inodes_lock);
	list_add_tail(&inode_cache_of(inode)->lru, &inodes);
	spin_unlock(&inodes_lock);
	count(get_fuse_conn(inode), 1);
}

void virtio_fs_remove_inode(struct inode *inode)
{
	if (!inode_cache_of(inode)->lru.next)
		return;
	spin_lock(&inodes_lock);
	list_del(&inode_cache_of(inode)->lru);
	spin_unlock(&inodes_lock);
	count(get_fuse_conn(inode), -1);
}
