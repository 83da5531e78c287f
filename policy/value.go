package policy

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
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
			return entry.errorf("unknown key; %s", suggest(key, "", maps.Keys(known)))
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
