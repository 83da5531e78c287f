#!/usr/bin/env bash
# build.sh DIR builds agentbox's tree in DIR: bin/ and lib/agentbox/. The programs find the rest
# relative to themselves, so the tree works wherever it is moved.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

mkdir -p "$1"
out=$(realpath "$1")
lib=$out/lib/agentbox
cd "$REPO"

vmm=$(rootfs/vmm-tree.sh)
kernel=$(guest-kernel/build.sh)

say "building agentbox"
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
export CGO_ENABLED=0
go build -trimpath -ldflags="-s -w -X $(go list -m)/internal/version.Version=$(scripts/version.sh)" \
	-o "$out/bin/" ./cmd/agentbox ./cmd/containerd-shim-agentbox-v1
go build -trimpath -buildvcs=false -ldflags='-s -w' -o "$tmp/agent" ./cmd/agentbox-agent

rm -rf "$lib"
mkdir -p "$lib/guest"
cp -r "$vmm" "$lib/vmm"
rootfs/guest-image.sh "$tmp/agent" "$lib/guest"
install -m 644 "$kernel/vmlinux" "$lib/guest/vmlinux"
install -m 644 "$kernel/config" "$lib/guest/doc/linux.config"
install -m 644 "$kernel/copyright" "$lib/guest/doc/linux.copyright"
cat "$kernel/packages.tsv" >>"$lib/guest/doc/packages.tsv"
install -m 644 LICENSE "$lib/LICENSE"
