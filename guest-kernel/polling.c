// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Has a task poll for the answer to its request, if its CPU has nothing else to do.
 *
 * Most answers come sooner than a task can sleep and be woken, which takes a halt, an interrupt, a worker and often an
 * IPI. One task polls at a time, and wakes the others. Where answers are slow, as on a busy host, polling would only
 * take a core from virtiofsd. So each time that it fails, twice as many requests then go without.
 */
#include "fuse_i.h"

#include <linux/sched/stat.h>
#include <linux/timekeeping.h>

#define POLL_NS NSEC_PER_MSEC
#define MAX_BACKOFF 256

/* It guards the two counts: of the requests still to go without, and of how many will after the next failure. */
static unsigned long polling;
static unsigned int to_skip, backoff;

bool virtio_fs_keep_polling(struct fuse_req *req, u64 deadline)
{
	if (test_bit(FR_FINISHED, &req->flags) || need_resched() || !single_task_running())
		return false;
	cpu_relax();
	return ktime_get_ns() < deadline;
}

void virtio_fs_poll(struct fuse_req *req)
{
	if (!fuse_is_virtio_fs(req->fm->fc) || !single_task_running() || test_and_set_bit_lock(0, &polling))
		return;
	if (to_skip) {
		to_skip--;
	} else {
		u64 deadline = ktime_get_ns() + POLL_NS;

		virtio_fs_poll_queue(req, deadline);
		/* An answer can also be late because the host ran virtiofsd in place of this CPU. */
		if (ktime_get_ns() < deadline) {
			backoff /= 2;
		} else {
			to_skip = backoff;
			backoff = min(2 * backoff + 1, MAX_BACKOFF);
		}
	}
	clear_bit_unlock(0, &polling);
}
