#!/usr/bin/env bash
# dist.sh TREE OUT packs a built tree as a tarball and as a Debian package.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

tree=$1 out=$2
version=$("$REPO/scripts/version.sh")
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$REPO" log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
mkdir -p "$out"
rm -f "$out"/agentbox[-_]*

name=agentbox-$version-linux-amd64
cp -r "$tree" "$tmp/$name"
tar -C "$tmp" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -czf "$out/$name.tar.gz" "$name"

root=$tmp/deb
mkdir -p "$root/DEBIAN"
mv "$tmp/$name" "$root/usr"
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
install -D -m 644 /dev/stdin "$root/usr/share/doc/agentbox/copyright" <<-TEXT
	agentbox is under the Apache License 2.0: see /usr/lib/agentbox/LICENSE.

	The versions and copyright files of what it includes are in /usr/lib/agentbox/doc (Go modules),
	/usr/lib/agentbox/vmm/doc and /usr/lib/agentbox/guest/doc (Debian packages).
TEXT
install -D -m 644 -t "$root/usr/lib/systemd/system" "$REPO"/internal/host/install/agentbox.{socket,service}
# These set up only the group and its socket. `agentbox install` alone edits an engine's files.
for script in postinst prerm postrm; do
	install -m 755 "$REPO/scripts/debian/$script.sh" "$root/DEBIAN/$script"
done
cat >"$root/DEBIAN/control" <<-TEXT
	Package: agentbox
	Version: $version
	Architecture: amd64
	Maintainer: The agentbox authors
	Installed-Size: $(du -sk "$root/usr" | cut -f1)
	Depends: init-system-helpers, passwd
	Recommends: containerd (>= 1.7) | containerd.io (>= 1.7)
	Section: admin
	Priority: optional
	Description: containerd runtime that runs each container in a microVM
	 Egress is denied unless an annotation allows it, and the host enforces the
	 policy. Run "agentbox install" to register it with containerd and Docker.
TEXT
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$out/agentbox_${version}_amd64.deb" >/dev/null
say "wrote $(cd "$out" && echo agentbox[-_]*) in $out"
