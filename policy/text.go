package policy

import (
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// isBlank reports whether r is white space, or one of the invisible characters
// that come along with pasted text.
func isBlank(r rune) bool {
	return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b'
}

// trim removes the blanks and stray quotes around s.
func trim(s string) string {
	return strings.TrimFunc(s, func(r rune) bool {
		return isBlank(r) || strings.ContainsRune("\"'`‘’“”", r)
	})
}

// splitList returns the entries of a list separated by commas, semicolons or
// blanks, without the empty ones.
func splitList(s string) []string {
	var entries []string
	for field := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || r == ';' || isBlank(r) }) {
		if entry := trim(field); entry != "" {
			entries = append(entries, entry)
		}
	}
	return entries
}

// splitNames returns the distinct entries of a list of profiles, secrets or the
// like, whose letter case makes no difference.
func splitNames(s string) []string {
	seen := map[string]bool{}
	return slices.DeleteFunc(splitList(strings.ToLower(s)), func(name string) bool {
		repeated := seen[name]
		seen[name] = true
		return repeated
	})
}

// quote formats what a user typed for an error message, cut to a readable length.
func quote(s string) string {
	const limit = 100
	if len(s) > limit {
		return strconv.Quote(s[:limit]) + "..."
	}
	return strconv.Quote(s)
}

// suggest returns advice for someone who typed word instead of one of choices:
// the nearest if it is near, and otherwise all. Each is shown after prefix.
func suggest(word, prefix string, choices iter.Seq[string]) string {
	sorted := slices.Sorted(choices)
	if len(sorted) == 0 {
		return "none is defined"
	}
	word = strings.ToLower(word[:min(len(word), 100)])
	nearest := slices.MinFunc(sorted, func(a, b string) int { return distance(word, a) - distance(word, b) })
	if distance(word, nearest) <= max(2, len(nearest)/2) {
		return fmt.Sprintf("did you mean %q?", prefix+nearest)
	}
	return "the choices are " + prefix + strings.Join(sorted, ", "+prefix)
}

// distance is the Levenshtein distance between a and b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
