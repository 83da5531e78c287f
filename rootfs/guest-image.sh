#!/usr/bin/env bash
# guest-image.sh AGENT OUT writes OUT/image.erofs, the guest's read-only root file system with the
# agent and crun, and OUT/doc, the versions and copyright files of the packages in it.

# shellcheck source=rootfs/lib.sh
. "$(dirname "$0")/lib.sh"

agent=$1 out=$2

# crun needs libsystemd only for a host that runs systemd, and the guest does not. Yet loading it, with libm, was a
# fifth of each run of crun. So the guest gets a library of that name whose functions all fail with ENOSYS.
take_crun() {
	local debs=$1 tree=$2 tmp=$3
	take_program "$debs" usr/bin/crun "$tree"
	nm --dynamic --undefined-only --with-symbol-versions "$tree/bin/crun" | awk -F'[ @]+' -v tmp="$tmp" '
		$4 ~ /^LIBSYSTEMD_/ { print "int " $3 "(void) { return -38; }" >tmp "/stub.c"; names[$4] = names[$4] " " $3 ";" }
		END { for (version in names) print version " { global:" names[version] " };" | "sort >" tmp "/stub.map" }'
	gcc -shared -nostdlib -s -Wl,-z,noseparate-code,-soname,libsystemd.so.0,--version-script="$tmp/stub.map" -o "$tree/lib/libsystemd.so.0" "$tmp/stub.c"
	rm "$tree/lib/libm.so.6" "$tree/doc/libsystemd0.copyright"
	sed -i '/^libsystemd0\t/d' "$tree/doc/packages.tsv"
	"$tree/lib64/$LOADER" --inhibit-cache --library-path "$tree/lib" "$tree/bin/crun" --version >/dev/null
}

debs=$(packages)
base=$(cached guest "$(digest "$0" "$REPO/rootfs/lib.sh" "$debs/packages.tsv")" take_crun "$debs")

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
cp -r "$base"/{bin,lib,lib64} "$root"
install -m 755 "$agent" "$root/init"
mkdir "$root"/{dev,proc,run,sys,tmp,var}

mkdir -p "$out/doc"
cp "$base"/doc/* "$out/doc"
# Uncompressed, because unpacking costs an emulated CPU more than reading does. The fixed time and
# UUID make the image depend on its files alone.
mkfs.erofs --quiet --all-root -T0 -U 00000000-0000-0000-0000-000000000000 "$out/image.erofs" "$root"
