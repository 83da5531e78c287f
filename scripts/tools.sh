#!/usr/bin/env bash
# tools.sh SET builds a set of development tools, and prints its cache directory.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

LINTERS=(golangci-lint=2.12.2 actionlint=1.7.12)
DEBIAN_ENGINES=(containerd docker.io docker-cli docker-compose runsc)
KUBERNETES=(kubernetes-{node,server,client}"=1.34.3" etcd)
DEBIAN_IMAGE=(acl ca-certificates git make passwd sudo systemd systemd-sysv)
# The commit of the last release, which `make test-upgrade` upgrades from.
RELEASED=c30021e31eda25e23185d0d523c518c82a0c77a7
# What the benchmark of files works on, and with. The date fixes the versions of the packages' dependencies.
NODE_MODULES=(--before=2025-11-15 express@5.1.0 eslint@9.39.1 typescript@5.9.3 lodash@4.17.21 date-fns@4.1.0)
NODE_IMAGE=(git nodejs ripgrep)
AGENT_SANDBOX=v1.0.13
DEVCONTAINER=@devcontainers/cli@0.91
MCP_SDK=@modelcontextprotocol/sdk@1.32.3
# What `make test-agents` installs from its mock registry: each agent, and its package for this platform.
AGENTS=(@anthropic-ai/claude-code{,-linux-x64}@2.1.358 @openai/codex@0.177.3{,-linux-x64} @google/gemini-cli@0.72.0 @lydell/node-pty{,-linux-x64}@1.1.0)
AGENTS_NPM=npm@11.19.1
# The clients that the tests of the API and of agentbox mcp drive.
API_CLIENTS=(e2b@2.52.0 "$MCP_SDK" @openai/agents{,-extensions}@0.18.0 zod@4.6.7 ws@8.23.4)
export CGO_ENABLED=0

# go runs Go without the line that it prints for each module that it downloads.
go() { { command go "$@" 2>&1 >&3 | sed '/^go: downloading /d' >&2; } 3>&1; }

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

# The least that a lab needs, with nothing to compile.
demo() {
	say "fetching containerd and busybox from Debian $SUITE"
	unpack_debs "$2/debs" containerd busybox-static
	cp "$2"/debs/usr/bin/{containerd,ctr,busybox} "$1"
}

debian_engines() {
	say "fetching containerd 1.7 and Docker from Debian $SUITE"
	unpack_debs "$2/debs" "${DEBIAN_ENGINES[@]}"
	cp "$2"/debs/usr/bin/{containerd,containerd-shim-runc-v2,ctr,docker,runsc} "$2"/debs/usr/sbin/{dockerd,docker-proxy} "$1"
	find "$2/debs/usr" -type f \( -name docker-compose -o -name docker-init -o -name tini-static \) -perm -100 -exec cp {} "$1" \;
	[[ -e $1/docker-init ]] || mv "$1/tini-static" "$1/docker-init"
}

debian_image() {
	say "building a Debian $SUITE image for the lab"
	# The lab has no route to the mirrors that it was made from, and each test names its own.
	# shellcheck disable=SC2016 # mmdebstrap's shell expands these.
	debootstrap_suite "$1/root.tar" --variant=apt --include="${DEBIAN_IMAGE[*]}" \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' \
		--customize-hook='chroot "$1" useradd --create-home --uid 1000 user' \
		--customize-hook='rm -f "$1"/etc/apt/sources.list "$1"/etc/apt/sources.list.d/* "$1"/etc/resolv.conf "$1"/etc/hostname'
}

node_project() {
	say "building a Debian $SUITE image with Node.js, and fetching a node_modules, for the benchmarks"
	quietly "$2/log" npm install --ignore-scripts --no-package-lock --prefix "$2" "${NODE_MODULES[@]}"
	tar -C "$2" --sort=name --owner=0 --group=0 -cf "$1/node_modules.tar" node_modules
	debootstrap_suite "$1/root.tar" --variant=essential --include="${NODE_IMAGE[*]}" --dpkgopt='path-exclude=/usr/share/doc/*'
}

# from_conda_forge DIR PACKAGE... installs the packages in DIR/env.
from_conda_forge() {
	local dir=$1
	shift
	command -v micromamba >/dev/null || die "$* come from conda-forge; put micromamba on PATH"
	say "fetching $* from conda-forge"
	quietly "$dir/log" micromamba create --yes --root-prefix "$dir/mamba" --prefix "$dir/env" --override-channels --channel conda-forge "$@"
}

kubernetes() {
	from_conda_forge "$2" "${KUBERNETES[@]}"
	cp "$2"/env/bin/{kubelet,kube-apiserver,kube-controller-manager,kube-scheduler,kube-proxy,kubectl,etcd} "$1"
}

critest() {
	say "building critest; this happens once, and takes about 4 minutes of CPU"
	go -C "$REPO/integration/critools" test -c -vet=off -trimpath -ldflags='-s -w' -o "$1/critest" sigs.k8s.io/cri-tools/cmd/critest
	# The static one's shell runs its own applets without looking for a file, which a case about masked files minds.
	(cd "$2" && apt-get download busybox && dpkg-deb --extract busybox_*.deb .)
	find "$2" -type f -path '*/bin/busybox' -exec cp {} "$1/busybox-dynamic" \;
}

agent_sandbox() {
	local module=sigs.k8s.io/agent-sandbox
	say "building the controller of $module; this happens once, and takes about 4 minutes of CPU"
	GOBIN=$1 go -C "$2" install -trimpath -ldflags='-s -w' "$module/cmd/agent-sandbox-controller@$AGENT_SANDBOX"
	cp -r --no-preserve=mode "$(go env GOMODCACHE)/$module@$AGENT_SANDBOX/k8s/crds" "$1"
}

devcontainer() {
	say "fetching the devcontainer CLI"
	quietly "$2/log" npm install --ignore-scripts --prefix "$1" "$DEVCONTAINER"
	ln -s node_modules/.bin/devcontainer "$1/devcontainer"
}

clients() {
	say "fetching GitHub's CLI from Debian $SUITE, and the MCP SDK"
	unpack_debs "$2/debs" gh
	cp "$2/debs/usr/bin/gh" "$1"
	quietly "$2/log" npm install --ignore-scripts --prefix "$1" "$MCP_SDK"
}

agents() {
	say "fetching the coding agents, and building a Debian $SUITE image with Node.js for them"
	mkdir "$1/packages" "$2/npm"
	quietly "$2/log" npm pack --ignore-scripts --pack-destination "$1/packages" "${AGENTS[@]}"
	# Debian's own npm is some hundreds of packages.
	quietly "$2/log" npm pack --ignore-scripts --pack-destination "$2" "$AGENTS_NPM"
	tar -C "$2/npm" --strip-components=1 -xf "$2"/npm-*.tgz
	# shellcheck disable=SC2016 # mmdebstrap's shell expands these.
	debootstrap_suite "$1/root.tar" --variant=apt --include='ca-certificates git nodejs procps' \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' \
		--customize-hook="copy-in $2/npm /usr/local/lib" --customize-hook='ln -s ../lib/npm/bin/npm-cli.js "$1"/usr/local/bin/npm' \
		--customize-hook='rm -f "$1"/etc/apt/sources.list "$1"/etc/apt/sources.list.d/* "$1"/etc/resolv.conf "$1"/etc/hostname'
}

api_clients() {
	say "fetching the SDKs of E2B, of MCP and of an agent framework"
	quietly "$2/log" npm install --ignore-scripts --no-package-lock --prefix "$1" "${API_CLIENTS[@]}"
}

lint() {
	from_conda_forge "$2" "${LINTERS[@]}"
	cp "$2"/env/bin/{golangci-lint,actionlint} "$1"
}

released() {
	git -C "$REPO" cat-file -e "$RELEASED" || die "this clone lacks the released commit; run git fetch --unshallow"
	say "building the released commit, ${RELEASED:0:7}"
	git -C "$REPO" archive "$RELEASED" | tar -C "$2" -x
	go -C "$2" mod download
	GOFLAGS="$(go env GOFLAGS) -buildvcs=false" "$2/scripts/build.sh" "$1"
}

protoc() {
	GOBIN=$1 go -C "$REPO" install tool
}

case ${1:-} in
engines) cached engines "$(digest "$REPO"/integration/engines/go.{mod,sum} <(declare -f engines))" engines ;;
demo) cached demo "$(digest <(echo "$SUITE"; declare -f demo))" demo ;;
debian-engines) cached debian-engines "$(digest <(echo "$SUITE ${DEBIAN_ENGINES[*]}"))" debian_engines ;;
debian-image) cached debian-image "$(digest <(echo "$SUITE ${DEBIAN_IMAGE[*]}"; declare -f debian_image))" debian_image ;;
node-project) cached node-project "$(digest <(echo "$SUITE ${NODE_IMAGE[*]} ${NODE_MODULES[*]}"; declare -f node_project))" node_project ;;
kubernetes) cached kubernetes "$(digest <(echo "${KUBERNETES[@]}"; declare -f kubernetes))" kubernetes ;;
critest) cached critest "$(digest "$REPO"/integration/critools/go.{mod,sum} <(declare -f critest))" critest ;;
agent-sandbox) cached agent-sandbox "$(digest <(echo "$AGENT_SANDBOX"))" agent_sandbox ;;
devcontainer) cached devcontainer "$(digest <(echo "$DEVCONTAINER"))" devcontainer ;;
api-clients) cached api-clients "$(digest <(echo "${API_CLIENTS[@]}"))" api_clients ;;
agents) cached agents "$(digest <(echo "$SUITE ${AGENTS[*]} $AGENTS_NPM"; declare -f agents))" agents ;;
clients) cached clients "$(digest <(echo "$SUITE $MCP_SDK"))" clients ;;
lint) cached linters "$(digest <(echo "${LINTERS[@]}"))" lint ;;
released) cached released "${RELEASED:0:16}" released ;;
protoc) cached protoc "$(digest "$REPO/go.mod")" protoc ;;
*) die "usage: tools.sh engines|demo|debian-engines|debian-image|node-project|kubernetes|critest|agent-sandbox|devcontainer|clients|api-clients|agents|lint|released|protoc" ;;
esac
