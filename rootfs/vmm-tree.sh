#!/usr/bin/env bash
# Builds the VMM's tree, which is also the root of its jail, and prints its cache directory.

# shellcheck source=rootfs/lib.sh
. "$(dirname "$0")/lib.sh"

build() {
	local debs=$1 tree=$2 program rom
	say "assembling the VMM's tree"
	for program in usr/bin/qemu-system-x86_64 usr/libexec/virtiofsd usr/sbin/mke2fs; do
		take_program "$debs" "$program" "$tree"
	done
	for rom in qboot.rom pvh.bin kvmvapic.bin; do
		take "$debs" "usr/share/qemu/$rom" "$tree" "firmware/$rom"
	done
}

debs=$(packages)
cached vmm "$(digest "$0" "$REPO/rootfs/lib.sh" "$debs/packages.tsv")" build "$debs"
