package policy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const (
	maxPathLength = 8 << 10
	maxReadings   = 64
)

var (
	pathParameters = lazyregexp.New(`;[^/]*`)
	repeatedSlash  = lazyregexp.New(`//+`)
)

// rewrites are what some server, or a proxy before it, does to a path.
var rewrites = []func(string) string{
	func(s string) string { return unescape(s, func(byte) bool { return true }) },
	func(s string) string { return unescape(s, func(c byte) bool { return c == '.' }) },
	func(s string) string { return unescape(s, func(c byte) bool { return c == '/' }) },
	func(s string) string { return strings.ReplaceAll(s, `\`, "/") },
	func(s string) string { return pathParameters.ReplaceAllString(s, "") },
	func(s string) string { return repeatedSlash.ReplaceAllString(s, "/") },
	func(s string) string { return s[:strings.IndexAny(s+"#", "#?\x00")] },
	removeDotSegments,
}

// readings returns the segments of every path that a server might take path
// for, by applying the rewrites in every order. It returns nil for a path that
// is not absolute, too long or too ambiguous to be judged.
func readings(path string) [][]string {
	if len(path) > maxPathLength || !strings.HasPrefix(path, "/") {
		return nil
	}
	found := []string{path}
	for i := 0; i < len(found); i++ {
		for _, rewrite := range rewrites {
			if next := rewrite(found[i]); !slices.Contains(found, next) {
				found = append(found, next)
			}
		}
		if len(found) > maxReadings {
			return nil
		}
	}
	all := make([][]string, len(found))
	for i, reading := range found {
		all[i] = segments(reading)
	}
	return all
}

// segments splits an absolute path and decodes each part. A final slash makes no
// difference.
func segments(path string) []string {
	parts := strings.Split(strings.TrimSuffix(path, "/"), "/")[1:]
	for i, part := range parts {
		parts[i] = unescape(part, func(byte) bool { return true })
	}
	return parts
}

func removeDotSegments(path string) string {
	var kept []string
	for _, segment := range strings.Split(path, "/")[1:] {
		switch segment {
		case ".":
		case "..":
			kept = kept[:max(0, len(kept)-1)]
		default:
			kept = append(kept, segment)
		}
	}
	return "/" + strings.Join(kept, "/")
}

// unescape decodes the valid percent-escapes of the wanted bytes.
func unescape(s string, wanted func(byte) bool) string {
	if !strings.Contains(s, "%") {
		return s
	}
	var b strings.Builder
	for i := 0; i < len(s); i++ {
		c := s[i]
		if c == '%' && i+2 < len(s) {
			if n, err := strconv.ParseUint(s[i+1:i+3], 16, 8); err == nil && wanted(byte(n)) {
				c, i = byte(n), i+2
			}
		}
		b.WriteByte(c)
	}
	return b.String()
}

// escape percent-encodes all that is not printable ASCII, and the bytes of also.
func escape(s, also string) string {
	var b strings.Builder
	for _, c := range []byte(s) {
		if c <= ' ' || c > '~' || strings.IndexByte(also, c) >= 0 {
			fmt.Fprintf(&b, "%%%02X", c)
		} else {
			b.WriteByte(c)
		}
	}
	return b.String()
}
