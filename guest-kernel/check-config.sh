#!/usr/bin/env bash
# check-config.sh WANTED RESULT fails, naming each one, if options in WANTED do not hold in RESULT.
# Kconfig silently drops an option whose dependencies are not met.
set -euo pipefail

awk '
	FNR == NR { if (/^CONFIG_/) have[substr($0, 1, index($0, "=") - 1)] = $0; next }
	/^CONFIG_/ {
		name = substr($0, 1, index($0, "=") - 1)
		if (have[name] != $0) { print "asked for " $0 ", got " (have[name] ? have[name] : "nothing"); bad = 1 }
	}
	/^# CONFIG_[A-Za-z0-9_]+ is not set$/ && have[$2] { print "asked for no " $2 ", got " have[$2]; bad = 1 }
	END { exit bad }
' "$2" "$1" >&2
