// Package plural words counts.
package plural

import "fmt"

// Count returns a number with its noun, which must have a regular plural.
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
