// Package version names this build.
package version

// Version is set by the linker, from scripts/version.sh.
var Version = "0.0.0+unknown"
