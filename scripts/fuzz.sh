#!/usr/bin/env bash
# fuzz.sh TIME runs each fuzz test for that long. An input that fails is left in its package's testdata.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$REPO" || exit
status=0
while IFS=: read -r file name; do
	say "fuzzing ${name#func }"
	go test "./${file%/*}" -run NONE -fuzz "^${name#func }\$" -fuzztime "$1" -fuzzminimizetime 5s | grep -v '^fuzz: ' || status=1
done < <(grep -ro --include='*_test.go' '^func Fuzz[A-Za-z]*' .)
exit "$status"
