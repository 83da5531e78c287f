# shellcheck shell=bash
# Helpers for the build scripts: the cache, and Debian 13 packages unpacked without being installed.

set -euo pipefail
umask 022
PATH=$PATH:/usr/sbin:/sbin

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${AGENTBOX_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/agentbox}
SUITE=trixie
export REPO CACHE

say() { printf '==> %s\n' "$*" >&2; }

die() {
	printf 'error: %s\n' "$*" >&2
	exit 1
}

# digest FILE... prints a short hash of the files' contents.
digest() { cat "$@" | sha256sum | cut -c1-16; }

# cached NAME KEY COMMAND... prints the path of a cache entry. If the entry is missing, COMMAND runs
# first with two more arguments: the directory to fill, and one for temporary files. An entry appears
# only when it is complete, and concurrent builds of one name wait for each other.
#
# Call it as a command of its own or in a plain assignment: in a condition, bash ignores errexit.
cached() {
	local name=$1 entry=$CACHE/$1-$2
	shift 2
	if [[ -d $entry ]]; then
		echo "$entry"
		return
	fi
	mkdir -p "$CACHE"
	(
		set -e
		flock 9
		[[ -d $entry ]] && exit
		rm -rf --one-file-system "$entry.part" "$entry.tmp"
		mkdir "$entry.part" "$entry.tmp"
		"$@" "$entry.part" "$entry.tmp" >&2 9>&-
		rm -rf --one-file-system "$entry.tmp"
		mv "$entry.part" "$entry"
	) 9>"$CACHE/$name.lock"
	local status=$?
	((status == 0)) || exit "$status"
	echo "$entry"
}

# quietly LOG COMMAND... runs COMMAND with its output in LOG, and shows the end of LOG if it fails.
quietly() {
	local log=$1
	shift
	"$@" >"$log" 2>&1 && return
	tail -n 40 "$log" >&2
	die "$1 failed; its whole output is in $log"
}

# host_mirror LABEL prints the address at which the host's apt finds the archive with that label.
host_mirror() {
	# apt learns labels from the package lists, which a fresh machine may not have.
	[[ -n $(apt-get indextargets) ]] || apt-get update >/dev/null 2>&1 || true
	# shellcheck disable=SC2016 # apt expands this, not the shell.
	apt-get indextargets --format '$(REPO_URI)' "Label: $1" | sort -u | sed -n 1p
}

# debootstrap_suite TARGET OPTION... runs mmdebstrap against the host's own Debian mirrors, or against
# DEBIAN_MIRROR and DEBIAN_SECURITY_MIRROR. A host with neither (Ubuntu) gets mmdebstrap's defaults.
debootstrap_suite() {
	local target=$1 sources=() main security
	local signed='[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
	shift
	main=${DEBIAN_MIRROR:-$(host_mirror Debian)}
	security=${DEBIAN_SECURITY_MIRROR:-$(host_mirror Debian-Security)}
	if [[ -n $main ]]; then
		sources+=("deb $signed $main $SUITE main")
		[[ -z $security ]] || sources+=("deb $signed $security $SUITE-security main")
	fi
	quietly "$target.log" mmdebstrap --architectures=amd64 "$@" "$SUITE" "$target" "${sources[@]}"
	rm "$target.log"
}

# unpack_debs DIR PACKAGE... unpacks the packages and their dependencies into DIR. DIR/packages.tsv
# gets a line for each (name, version, source package), and DIR/files.tsv one for each file (path, package).
unpack_debs() {
	local dir=$1 deb name
	shift
	debootstrap_suite "$dir" --variant=extract --include="$*" --skip=essential/unlink --skip=cleanup/apt/cache
	for deb in "$dir"/var/cache/apt/archives/*.deb; do
		name=$(dpkg-deb --field "$deb" Package)
		# shellcheck disable=SC2016 # dpkg expands these, not the shell.
		dpkg-deb --show --showformat='${Package}\t${Version}\t${source:Package}\n' "$deb" >>"$dir/packages.tsv"
		dpkg-deb --fsys-tarfile "$deb" | tar -t | sed -n "s|^\.\(.*[^/]\)\$|\1\t$name|p" >>"$dir/files.tsv"
		rm "$deb"
	done
}
