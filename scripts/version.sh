#!/usr/bin/env bash
# Prints this build's version, in a form that dpkg orders correctly: the last tag (or 0.0.0), then
# the number of commits and the commit if there are any since.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! commit=$(git rev-parse --short HEAD 2>/dev/null); then
	echo 0.0.0+unknown
elif described=$(git describe --tags --match 'v[0-9]*' 2>/dev/null); then
	sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/' <<<"$described"
else
	echo "0.0.0+$(git rev-list --count HEAD).g$commit"
fi
