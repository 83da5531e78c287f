# shellcheck shell=bash
# Copies programs, and only the libraries they load, out of the unpacked Debian packages.

# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"

PACKAGES=(qemu-system-x86 virtiofsd crun e2fsprogs)
LIBDIR=usr/lib/x86_64-linux-gnu
LOADER=ld-linux-x86-64.so.2

fetch_packages() {
	say "fetching ${PACKAGES[*]} from Debian $SUITE"
	unpack_debs "$2/debs" "${PACKAGES[@]}"
	rm -rf "${2:?}/debs/dev"
	mv "$2"/debs/* "$1"
}

# packages prints the cache directory that holds the unpacked packages.
packages() { cached debs "$(digest <(echo "$SUITE ${PACKAGES[*]}"))" fetch_packages; }

# take DEBS FILE TREE DEST copies DEBS/FILE to TREE/DEST, and records its package's version and
# copyright file under TREE/doc.
take() {
	local debs=$1 tree=$3 real package
	real=$(realpath "$debs/$2")
	install -D -m "$(stat -c %a "$real")" "$real" "$tree/$4"
	package=$(awk -F'\t' -v f="${real#"$(realpath "$debs")"}" '$1 == f { print $2; exit }' "$debs/files.tsv")
	[[ -n $package ]] || die "no package owns $2"
	[[ ! -e $tree/doc/$package.copyright ]] || return 0
	install -D -m 644 "$debs/usr/share/doc/$package/copyright" "$tree/doc/$package.copyright"
	awk -v p="$package" '$1 == p' "$debs/packages.tsv" >>"$tree/doc/packages.tsv"
}

# take_program DEBS FILE TREE copies a program to TREE/bin and its libraries to TREE/lib, where the
# loader finds them once TREE is the root.
take_program() {
	local debs=$1 tree=$3 libraries name path
	take "$debs" "$2" "$tree" "bin/${2##*/}"
	take "$debs" "$LIBDIR/$LOADER" "$tree" "lib64/$LOADER"
	libraries=$("$debs/$LIBDIR/$LOADER" --inhibit-cache --library-path "$debs/$LIBDIR" --list "$debs/$2")
	while read -r name _ path _; do
		[[ $name != */* && $path == /* ]] || continue
		[[ $path == "$debs"/* ]] || die "$2 needs $name, which is not among the packages"
		take "$debs" "${path#"$debs"/}" "$tree" "lib/$name"
	done <<<"$libraries"
}
