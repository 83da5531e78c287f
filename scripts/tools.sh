#!/usr/bin/env bash
# tools.sh engines|lint|protoc builds a set of development tools, and prints its cache directory.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

GOLANGCI_LINT=github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
export CGO_ENABLED=0

engines() {
	say "building containerd, ctr and nerdctl for the lab; this happens once, and takes about 5 minutes of CPU"
	GOBIN=$1 go -C "$REPO/integration/engines" install -trimpath -ldflags='-s -w' \
		-tags no_btrfs,no_devmapper,no_zfs,no_ipfs,no_tracing tool
}

lint() {
	say "building golangci-lint"
	GOBIN=$1 go install -trimpath -ldflags='-s -w' "$GOLANGCI_LINT"
}

protoc() {
	GOBIN=$1 go -C "$REPO" install tool
}

case ${1:-} in
engines) cached engines "$(digest "$REPO"/integration/engines/go.{mod,sum})" engines ;;
lint) cached lint "$(digest <(echo "$GOLANGCI_LINT"; go version))" lint ;;
protoc) cached protoc "$(digest "$REPO/go.mod")" protoc ;;
*) die "usage: tools.sh engines|lint|protoc" ;;
esac
