package policy

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// value is a value in the host's configuration, which knows where it stands.
type value struct {
	doc  *document
	path []string
	raw  any
}

// fields maps each key that a table may have to the function that reads it.
type fields map[string]func(value) error

func (v value) errorf(format string, args ...any) error {
	return v.doc.errorf(v.path, format, args...)
}

// each calls read for every entry of a table, in the order of their keys.
func (v value) each(read func(key string, entry value) error) error {
	table, ok := v.raw.(map[string]any)
	if !ok {
		return v.errorf("must be a table, as in [%s]", strings.Join(v.path, "."))
	}
	for _, key := range slices.Sorted(maps.Keys(table)) {
		if err := read(key, value{v.doc, append(slices.Clip(v.path), key), table[key]}); err != nil {
			return err
		}
	}
	return nil
}

// table reads a table that may have only the given keys.
func (v value) table(known fields) error {
	return v.each(func(key string, entry value) error {
		read, ok := known[key]
		if !ok {
			return entry.errorf("unknown key; %s", suggestKey(key, "", maps.Keys(known)))
		}
		return read(entry)
	})
}

// text returns a string, number or boolean as an annotation would spell it, so
// that both go through one parser.
func (v value) text() (string, error) {
	switch raw := v.raw.(type) {
	case string, int64, bool:
		return fmt.Sprint(raw), nil
	case float64:
		return strconv.FormatFloat(raw, 'f', -1, 64), nil
	}
	return "", v.errorf("must be one string, number or boolean")
}

// scalar returns a function that parses a single value into dst.
func scalar[T any](dst *T, parse func(string) (T, error)) func(value) error {
	return func(v value) error {
		text, err := v.text()
		if err != nil {
			return err
		}
		if *dst, err = parse(text); err != nil {
			return v.errorf("%w", err)
		}
		return nil
	}
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(trim(text)) {
	case "true":
		return true, nil
	case "false":
		return false, nil
	}
	return false, fmt.Errorf("%s is neither true nor false", quote(text))
}

func verbatim(text string) (string, error) { return text, nil }

// items returns the entries of an array. A single value is an array of one.
func (v value) items() ([]string, error) {
	array, ok := v.raw.([]any)
	if !ok {
		array = []any{v.raw}
	}
	items := make([]string, len(array))
	for i, raw := range array {
		var err error
		if items[i], err = (value{v.doc, v.path, raw}).text(); err != nil {
			return nil, v.errorf("must be a string or an array of strings")
		}
	}
	return items, nil
}

// joined returns an array as an annotation would spell it.
func (v value) joined() (string, error) {
	items, err := v.items()
	return strings.Join(items, "\n"), err
}

// list is like scalar, for a value that may be an array.
func list[T any](dst *T, parse func(string) (T, error)) func(value) error {
	return func(v value) (err error) {
		if v.raw, err = v.joined(); err != nil {
			return err
		}
		return scalar(dst, parse)(v)
	}
}

// array is like list, but parses each entry whole, spaces and all.
func array(dst *[]string, parse func(string) (string, error)) func(value) error {
	return func(v value) (err error) {
		if *dst, err = v.items(); err != nil {
			return err
		}
		for i, item := range *dst {
			if (*dst)[i], err = parse(item); err != nil {
				return v.errorf("%w", err)
			}
		}
		return nil
	}
}

var labelSyntax = lazyregexp.New(`^[a-z0-9][a-z0-9_-]{0,62}$`)

// named returns a function that reads a table of tables, such as [secrets].
func named(read func(name string, entry value) error) func(value) error {
	return func(v value) error {
		seen := map[string]bool{}
		return v.each(func(key string, entry value) error {
			name := strings.ToLower(key)
			if !labelSyntax.MatchString(name) || seen[name] {
				return entry.errorf("a name has only letters, digits, hyphens and underscores, and differs from others by more than case")
			}
			seen[name] = true
			return read(name, entry)
		})
	}
}

func parseAbsolutePath(text string) (string, error) {
	if !path.IsAbs(text) {
		return "", fmt.Errorf("%s is not an absolute path", quote(text))
	}
	return path.Clean(text), nil
}
