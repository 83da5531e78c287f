#!/usr/bin/env bash
# guest-image.sh AGENT OUT writes OUT/image.erofs, the guest's read-only root file system with the
# agent and crun, and OUT/doc, the versions and copyright files of the packages in it.

# shellcheck source=rootfs/lib.sh
. "$(dirname "$0")/lib.sh"

agent=$1 out=$2

take_crun() { take_program "$1" usr/bin/crun "$2"; }

debs=$(packages)
base=$(cached guest "$(digest "$REPO/rootfs/lib.sh" "$debs/packages.tsv")" take_crun "$debs")

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
cp -r "$base"/{bin,lib,lib64} "$root"
install -m 755 "$agent" "$root/init"
mkdir "$root"/{dev,proc,run,sys,tmp}

mkdir -p "$out/doc"
cp "$base"/doc/* "$out/doc"
# Uncompressed, because unpacking costs an emulated CPU more than reading does. The fixed time and
# UUID make the image depend on its files alone.
mkfs.erofs --quiet --all-root -T0 -U 00000000-0000-0000-0000-000000000000 "$out/image.erofs" "$root"
