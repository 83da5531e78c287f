// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/* /proc/fs/virtio-fs counts the requests that the guest has made of virtiofsd, by opcode. */
#include "fuse_i.h"

#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#define OPCODE(name) [FUSE_##name] = #name

static const char *const names[] = {
	[0] = "OTHER", OPCODE(LOOKUP), OPCODE(FORGET), OPCODE(GETATTR), OPCODE(SETATTR), OPCODE(READLINK), OPCODE(SYMLINK),
	OPCODE(MKNOD), OPCODE(MKDIR), OPCODE(UNLINK), OPCODE(RMDIR), OPCODE(RENAME), OPCODE(LINK), OPCODE(OPEN), OPCODE(READ),
	OPCODE(WRITE), OPCODE(STATFS), OPCODE(RELEASE), OPCODE(FSYNC), OPCODE(SETXATTR), OPCODE(GETXATTR), OPCODE(LISTXATTR),
	OPCODE(REMOVEXATTR), OPCODE(FLUSH), OPCODE(OPENDIR), OPCODE(READDIR), OPCODE(RELEASEDIR), OPCODE(FSYNCDIR),
	OPCODE(CREATE), OPCODE(IOCTL), OPCODE(FALLOCATE), OPCODE(READDIRPLUS), OPCODE(RENAME2), OPCODE(LSEEK),
	OPCODE(COPY_FILE_RANGE),
};

static atomic_long_t counts[ARRAY_SIZE(names)];

void virtio_fs_count_request(u32 opcode)
{
	atomic_long_inc(&counts[opcode < ARRAY_SIZE(names) && names[opcode] ? opcode : 0]);
}

static int show_counts(struct seq_file *file, void *unused)
{
	for (int i = 0; i < ARRAY_SIZE(names); i++)
		if (names[i])
			seq_printf(file, "%s %ld\n", names[i], atomic_long_read(&counts[i]));
	return 0;
}

static int __init add_counts(void)
{
	return proc_create_single("fs/virtio-fs", 0, NULL, show_counts) ? 0 : -ENOMEM;
}
fs_initcall(add_counts);
