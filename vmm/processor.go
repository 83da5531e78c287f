package vmm

import (
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
)

// cpuInfo returns the named fields of the first CPU's description.
func cpuInfo(keys ...string) []string {
	values := make([]string, len(keys))
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return values
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, 4096))
	first, _, _ := strings.Cut(string(text), "\n\n")
	for line := range strings.Lines(first) {
		key, value, _ := strings.Cut(line, ":")
		if i := slices.Index(keys, strings.TrimSpace(key)); i >= 0 {
			values[i] = strings.TrimSpace(value)
		}
	}
	return values
}

// Processor returns the model of the host's CPU, whose features a saved guest relies on.
func Processor() string { return cpuInfo("model name")[0] }

// instructionSet leaves out the flags that tell of the host's kernel, and so change with an upgrade.
var instructionSet = regexp.MustCompile(`^(s?sse|avx|amx|bmi|fma|f16c|v?aes|sha_ni|gfni|v?pclmul|rtm$|hle|xsave|pku|rdrand|rdseed|rdpid|adx|movbe|popcnt|fsgsbase|smap|smep|la57)`)

// Instructions returns the extensions that a guest under KVM may have come to rely on. Microcode or a kernel's
// options can take one away from a CPU whose model stays the same.
func Instructions() []string {
	return slices.DeleteFunc(strings.Fields(cpuInfo("flags")[0]), func(flag string) bool { return !instructionSet.MatchString(flag) })
}
