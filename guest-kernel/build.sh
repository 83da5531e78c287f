#!/usr/bin/env bash
# Builds the guest's kernel from Debian's source, and prints the cache directory that holds
# vmlinux, its config, its version and its copyright file.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"

here=$REPO/guest-kernel
package=linux-source-6.12
# agentbox's own code, all of which belongs in fs/fuse, and its changes to the kernel's.
sources=(host_cache.c host_clock.c host_events.c inode_limit.c lazy_open.c listing.c polling.c request_counts.c tmpfile.c)
headers=(host_cache.h)
patches=(forks.patch virtio-fs.patch host-cache.patch polling.patch inode-limit.patch scratch.patch)

# progress reports on the build whose output is on standard input, twice a minute.
progress() {
	local line count=0 next=$((SECONDS + 30))
	while read -r line; do
		[[ $line == CC\ * ]] && count=$((count + 1))
		((SECONDS >= next)) || continue
		next=$((SECONDS + 30))
		say "kernel: $count of about 1500 files compiled"
	done
}

build() {
	local out=$1 tmp=$2 file
	say "fetching the kernel's source"
	unpack_debs "$tmp/debs" "$package"
	tar -C "$tmp" -xf "$tmp/debs/usr/src/$package.tar.xz"
	cd "$tmp/$package" || exit
	cp "${sources[@]/#/$here/}" "${headers[@]/#/$here/}" fs/fuse/
	echo "obj-y += ${sources[*]/%.c/.o}" >>fs/fuse/Makefile
	for file in "${patches[@]}"; do
		quietly "$tmp/log" patch --strip=1 --input="$here/$file"
	done

	unset MAKEFLAGS MAKELEVEL
	export KBUILD_BUILD_USER=agentbox KBUILD_BUILD_HOST=agentbox KBUILD_BUILD_VERSION=1
	KBUILD_BUILD_TIMESTAMP=$(date -u -r Makefile)
	export KBUILD_BUILD_TIMESTAMP
	quietly "$tmp/log" make tinyconfig
	quietly "$tmp/log" scripts/kconfig/merge_config.sh -m .config "$here/config"
	quietly "$tmp/log" make olddefconfig
	"$here/check-config.sh" "$here/config" .config || die "options in guest-kernel/config did not take"

	say "building the guest's kernel; this happens once, and takes about 20 minutes of CPU"
	make -j"$(nproc)" vmlinux | progress
	strip -o "$out/vmlinux" vmlinux
	cp .config "$out/config"
	cp "$tmp/debs/usr/share/doc/$package/copyright" "$out/copyright"
	grep "^$package	" "$tmp/debs/packages.tsv" >"$out/packages.tsv"
}

# The configuration's comments are left out of the key, so rewording one does not cost a build.
cached kernel "$(digest <(echo "$package"; grep -E '^(# )?CONFIG_' "$here/config") \
	"${sources[@]/#/$here/}" "${headers[@]/#/$here/}" "${patches[@]/#/$here/}")" build
