package policy

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// Size is a number of bytes.
type Size int64

const (
	kib Size = 1 << (10 * (iota + 1))
	mib
	gib
	tib
)

const (
	maxCPUs   = 64
	minMemory = 128 * mib
	minDisk   = 64 * mib
	maxSize   = 16 * tib
)

var (
	sizeSyntax = lazyregexp.New(`^(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?$`)
	sizeUnits  = map[string]Size{"": 1, "k": kib, "m": mib, "g": gib, "t": tib}
)

// String formats s in the largest binary unit that divides it, as in "512Mi".
func (s Size) String() string {
	for _, unit := range []string{"t", "g", "m", "k"} {
		if n := sizeUnits[unit]; s != 0 && s%n == 0 {
			return fmt.Sprintf("%d%si", s/n, strings.ToUpper(unit))
		}
	}
	return strconv.FormatInt(int64(s), 10)
}

// parseSize reads a size no smaller than least. Every unit is binary.
func parseSize(text string, least Size) (Size, error) {
	text = trim(text)
	m := sizeSyntax.FindStringSubmatch(strings.ToLower(text))
	if m == nil {
		return 0, fmt.Errorf("%s is not a size; write one like 512Mi or 8Gi", quote(text))
	}
	number, err := strconv.ParseFloat(m[1], 64)
	bytes := number * float64(sizeUnits[m[2]])
	switch {
	case err != nil || bytes > float64(maxSize):
		return 0, fmt.Errorf("%s is above the maximum of %s", quote(text), maxSize)
	case bytes < float64(least) && m[2] == "":
		return 0, fmt.Errorf("%s is a number of bytes, below the minimum of %s; add a unit, Mi or Gi", quote(text), least)
	case bytes < float64(least):
		return 0, fmt.Errorf("%s is below the minimum of %s", quote(text), least)
	}
	return Size(bytes), nil
}

func parseCPUs(text string) (int, error) {
	text = trim(text)
	n, err := strconv.Atoi(strings.TrimSuffix(text, ".0"))
	if err != nil || n < 1 || n > maxCPUs {
		return 0, fmt.Errorf("%s is not a whole number of CPUs from 1 to %d", quote(text), maxCPUs)
	}
	return n, nil
}

func parsePool(text string) (int, error) {
	const maxPool = 32
	n, err := strconv.Atoi(trim(text))
	if err != nil || n < 0 || n > maxPool {
		return 0, fmt.Errorf("%s is not a number of VMs from 0 to %d", quote(text), maxPool)
	}
	return n, nil
}

func parseMemory(text string) (Size, error) { return parseSize(text, minMemory) }

func parseDisk(text string) (Size, error) { return parseSize(text, minDisk) }

func parseHeld(text string) (Size, error) { return parseSize(text, mib) }

func parseUndo(text string) (*Size, error) {
	if trim(text) == "0" {
		return new(Size), nil
	}
	size, err := parseSize(text, mib)
	return &size, err
}

var daysSyntax = lazyregexp.New(`^(\d{1,4})d(.*)$`)

// parseDuration reads a positive duration, which may start with a number of days.
func parseDuration(text string) (time.Duration, error) {
	text = trim(text)
	rest, days := strings.ToLower(strings.ReplaceAll(text, " ", "")), 0
	if m := daysSyntax.FindStringSubmatch(rest); m != nil {
		days, _ = strconv.Atoi(m[1])
		rest = cmp.Or(m[2], "0")
	}
	d, err := time.ParseDuration(rest)
	d += time.Duration(days) * 24 * time.Hour
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%s is not a duration; write one like 30s, 90m or 1d", quote(text))
	}
	return d, nil
}
