#!/usr/bin/env bash
# build.sh DIR builds agentbox's tree in DIR: bin/, lib/agentbox/ and share/. The programs find the rest
# relative to themselves, so the tree works wherever it is moved.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

mkdir -p "$1"
out=$(realpath "$1")
lib=$out/lib/agentbox
cd "$REPO"

tmp=$(mktemp -d)
# With an empty cache the kernel takes longest, so all else is done meanwhile.
set -m
guest-kernel/build.sh </dev/null >"$tmp/kernel" &
kernel_build=$!
set +m
trap 'kill -- "-$kernel_build" 2>/dev/null || true; rm -rf "$tmp"' EXIT

say "building agentbox"
go list -deps ./cmd/... 2>&1 >/dev/null | sed '/^go: downloading /d' >&2 # It fetches only the modules that they need.
export CGO_ENABLED=0
go build -trimpath -ldflags="-s -w -X $(go list -m)/internal/version.Version=$(scripts/version.sh)" \
	-o "$out/bin/" ./cmd/agentbox ./cmd/containerd-shim-agentbox-v1
go build -trimpath -buildvcs=false -ldflags='-s -w' -o "$tmp/agent" ./cmd/agentbox-agent
vmm=$(rootfs/vmm-tree.sh)
wait "$kernel_build"
kernel=$(<"$tmp/kernel")
trap 'rm -rf "$tmp"' EXIT

rm -rf "$lib"
mkdir -p "$lib/guest"
cp -r "$vmm" "$lib/vmm"
rootfs/guest-image.sh "$tmp/agent" "$lib/guest"
install -m 644 "$kernel/vmlinux" "$lib/guest/vmlinux"
install -m 644 "$kernel/config" "$lib/guest/doc/linux.config"
for file in guest-kernel/*.[ch] guest-kernel/*.patch; do
	install -m 644 "$file" "$lib/guest/doc/linux.${file##*/}"
done
install -m 644 "$kernel/copyright" "$lib/guest/doc/linux.copyright"
cat "$kernel/packages.tsv" >>"$lib/guest/doc/packages.tsv"
install -m 644 LICENSE "$lib/LICENSE"
scripts/default-presets.sh >"$lib/presets.toml"

# The licence of Go itself, and of each module that is linked into the programs.
mkdir "$lib/doc"
install -m 644 "$(go env GOROOT)/LICENSE" "$lib/doc/go.LICENSE" 2>/dev/null || true # Distributions keep it elsewhere.
modules=$(go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Version}} {{.Dir}}{{end}}{{end}}' ./cmd/... | sort -u)
while read -r module version dir; do
	printf '%s\t%s\n' "$module" "$version" >>"$lib/doc/modules.tsv"
	find "$dir" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -name 'NOTICE*' -o -name 'COPYING*' \) -exec cat {} + >"$lib/doc/${module//\//_}.LICENSE"
done <<<"$modules"

for file in bash:bash-completion/completions/agentbox zsh:zsh/site-functions/_agentbox fish:fish/vendor_completions.d/agentbox.fish; do
	"$out/bin/agentbox" completion "${file%%:*}" | install -D -m 644 /dev/stdin "$out/share/${file#*:}"
done
