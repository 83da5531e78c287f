#!/usr/bin/env bash
# fuzz.sh TIME [PACKAGE...] runs each fuzz test for that long. An input that fails is left in its package's testdata.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$REPO" || exit
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
status=0
while IFS=: read -r file name; do
	say "fuzzing ${name#func }"
	go test -c -fuzz . -o "$tmp/test" "./${file%/*}"
	# It is interrupted, because -fuzztime now and then reports its own deadline as a failure.
	env -C "${file%/*}" timeout --preserve-status --signal INT "$1" "$tmp/test" -test.run NONE -test.fuzz "^${name#func }\$" \
		-test.fuzzminimizetime 5s -test.fuzzcachedir "$CACHE/fuzz/${file%/*}" </dev/null 2>&1 | grep -v '^fuzz: ' || status=1
done < <(grep -ro --include='*_test.go' '^func Fuzz[A-Za-z]*' "${@:2}")
exit "$status"
