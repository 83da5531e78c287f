#!/usr/bin/env bash
# deps.sh GROUP... installs, with apt, whichever packages of the groups are missing.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# None of these starts a service.
declare -A groups=(
	[build]="bc binutils bison ca-certificates debian-archive-keyring erofs-utils flex gcc gpg libc6-dev libelf-dev mmdebstrap patch xz-utils"
	[test]="btrfs-progs containernetworking-plugins curl e2fsprogs git inotify-tools iproute2 iptables libcap2-bin nodejs openssh-client openssl procps python3-pip socat sqlite3 tmux xfsprogs"
	[demo]="curl git iproute2"
	[lint]="git shellcheck"
	[generate]="libprotobuf-dev protobuf-compiler"
)
# Docker's own packages bring a runc, and conflict with the distribution's.
command -v runc >/dev/null || groups[test]+=" runc"
compgen -G '/usr/lib/jvm/*openjdk*/bin/javac' >/dev/null || groups[test]+=" default-jdk-headless"
# NodeSource's nodejs brings an npm, and conflicts with the distribution's.
[[ -e /usr/bin/npm ]] || groups[test]+=" npm"

command -v go >/dev/null || die "agentbox needs Go $(sed -n 's/^go //p' "$REPO/go.mod") or later on PATH"
command -v apt-get >/dev/null || die "agentbox is built on Debian or Ubuntu; elsewhere, unpack the tarball that make dist writes"

missing=()
for group in "$@"; do
	for package in ${groups[$group]}; do
		# shellcheck disable=SC2016 # dpkg expands this, not the shell.
		[[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
done
((${#missing[@]} > 0)) || exit 0
((EUID == 0)) || die "these packages are missing; install them, or run this as root: ${missing[*]}"

say "installing ${missing[*]}"
log=$(mktemp)
# An unrelated source that cannot be reached is no reason to stop.
apt-get update >"$log" 2>&1 || true
DEBIAN_FRONTEND=noninteractive quietly "$log" apt-get install --yes --no-remove --no-install-recommends "${missing[@]}"
rm "$log"
