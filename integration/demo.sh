#!/usr/bin/env bash
# What `make demo` shows. It runs in the lab, where ok.test and no.test are mock servers.
set -euo pipefail

show() { printf '\n\033[1m%s\033[0m\n' "$*"; }
in_sandbox() {
	printf '  sandbox$ %s\n' "$1"
	nerdctl exec demo sh -c "$1" 2>&1 | sed 's/^/  /'
}

show "Booting a guest to check this host"
agentbox doctor | sed 's/^/  /'

flags=(--runtime io.containerd.agentbox.v1 --annotation io.agentbox.egress.allow=ok.test)
show "nerdctl run ${flags[*]}"
nerdctl run --detach --name demo "${flags[@]}" lab.test/curl:latest sleep 600 >/dev/null

show "The sandbox has a kernel of its own; the host's is $(uname -r)"
in_sandbox 'uname -r'

show "The annotation allows ok.test"
in_sandbox 'curl -sS https://ok.test/'

show "Everything else is denied"
if in_sandbox 'curl -sS https://no.test/'; then
	echo "error: the request was not denied" >&2
	exit 1
fi

nerdctl rm --force demo >/dev/null
