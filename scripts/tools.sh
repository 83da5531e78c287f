#!/usr/bin/env bash
# tools.sh SET builds a set of development tools, and prints its cache directory.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

LINTERS=(github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0 github.com/rhysd/actionlint/cmd/actionlint@v1.7.7)
DEBIAN_ENGINES=(containerd docker.io docker-cli docker-compose runsc)
KUBERNETES=(kubernetes-{node,server,client}"=1.34.3" etcd)
DEVCONTAINER=@devcontainers/cli@0.91
export CGO_ENABLED=0

engines() {
	say "building containerd, ctr and nerdctl for the lab; this happens once, and takes about 5 minutes of CPU"
	GOBIN=$1 go -C "$REPO/integration/engines" install -trimpath -ldflags='-s -w' \
		-tags no_btrfs,no_devmapper,no_zfs,no_ipfs,no_tracing tool
	# For the lab's images. Installing it would remove the busybox that a host's initramfs uses.
	cd "$2" || exit
	apt-get download busybox-static 2>/dev/null || { apt-get update >/dev/null || true; apt-get download busybox-static; }
	dpkg-deb --extract busybox-static_*.deb busybox
	find busybox -type f -path '*/bin/busybox' -exec cp {} "$1" \;
}

debian_engines() {
	say "fetching containerd 1.7 and Docker from Debian $SUITE"
	unpack_debs "$2/debs" "${DEBIAN_ENGINES[@]}"
	cp "$2"/debs/usr/bin/{containerd,containerd-shim-runc-v2,ctr,docker,runsc} "$2"/debs/usr/sbin/{dockerd,docker-proxy} "$1"
	find "$2/debs/usr" -type f \( -name docker-compose -o -name docker-init -o -name tini-static \) -perm -100 -exec cp {} "$1" \;
	[[ -e $1/docker-init ]] || mv "$1/tini-static" "$1/docker-init"
}

kubernetes() {
	command -v micromamba >/dev/null || die "the Kubernetes tests take their programs from conda-forge; put micromamba on PATH"
	say "fetching Kubernetes and etcd from conda-forge"
	quietly "$2/log" micromamba create --yes --root-prefix "$2/mamba" --prefix "$2/env" --override-channels --channel conda-forge "${KUBERNETES[@]}"
	cp "$2"/env/bin/{kubelet,kube-apiserver,kube-controller-manager,kube-scheduler,kube-proxy,kubectl,etcd} "$1"
}

critest() {
	say "building critest; this happens once, and takes about 4 minutes of CPU"
	go -C "$REPO/integration/critools" test -c -vet=off -trimpath -ldflags='-s -w' -o "$1/critest" sigs.k8s.io/cri-tools/cmd/critest
	# The static one's shell runs its own applets without looking for a file, which a case about masked files minds.
	(cd "$2" && apt-get download busybox && dpkg-deb --extract busybox_*.deb .)
	find "$2" -type f -path '*/bin/busybox' -exec cp {} "$1/busybox-dynamic" \;
}

devcontainer() {
	say "fetching the devcontainer CLI"
	quietly "$2/log" npm install --ignore-scripts --prefix "$1" "$DEVCONTAINER"
	ln -s node_modules/.bin/devcontainer "$1/devcontainer"
}

lint() {
	local linter
	for linter in "${LINTERS[@]}"; do
		say "building ${linter##*/}"
		GOBIN=$1 go install -trimpath -ldflags='-s -w' "$linter"
	done
}

protoc() {
	GOBIN=$1 go -C "$REPO" install tool
}

case ${1:-} in
engines) cached engines "$(digest "$REPO"/integration/engines/go.{mod,sum} <(declare -f engines))" engines ;;
debian-engines) cached debian-engines "$(digest <(echo "$SUITE ${DEBIAN_ENGINES[*]}"))" debian_engines ;;
kubernetes) cached kubernetes "$(digest <(echo "${KUBERNETES[@]}"; declare -f kubernetes))" kubernetes ;;
critest) cached critest "$(digest "$REPO"/integration/critools/go.{mod,sum} <(declare -f critest))" critest ;;
devcontainer) cached devcontainer "$(digest <(echo "$DEVCONTAINER"))" devcontainer ;;
lint) cached lint "$(digest <(echo "${LINTERS[@]}"; go version))" lint ;;
protoc) cached protoc "$(digest "$REPO/go.mod")" protoc ;;
*) die "usage: tools.sh engines|debian-engines|kubernetes|critest|devcontainer|lint|protoc" ;;
esac
