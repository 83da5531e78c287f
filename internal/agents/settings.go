package agents

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"reflect"
	"slices"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"
	"mvdan.cc/sh/v3/shell"
)

type table = map[string]any

// format is a kind of settings file into which keys can be merged.
type format struct {
	decode func([]byte, any) error
	encode func(any) ([]byte, error)
	// maxSize bounds the guest's file. TOML's decoder takes time that is quadratic in the keys, and recurses.
	maxSize int64
}

var formats = map[string]format{
	".json": {decodeJSON, func(v any) ([]byte, error) { return json.MarshalIndent(v, "", "  ") }, 16 << 20},
	".toml": {toml.Unmarshal, toml.Marshal, 128 << 10},
}

// decodeJSON keeps numbers as they are written.
func decodeJSON(data []byte, v any) error {
	if err := json.Unmarshal(data, new(json.RawMessage)); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode(v)
}

// CheckSettings refuses first-run files that [Home.AddSettings] could not read.
func CheckSettings(files map[string]string) error {
	for name, text := range files {
		if _, err := render(name, text, nil); err != nil {
			return err
		}
	}
	return nil
}

// AddSettings writes an agent's first-run files, with variables expanded as a shell would. It never changes what
// the sandbox has: a JSON or TOML file gets the keys and list entries that it lacks, and any other is written if absent.
func (h Home) AddSettings(files, variables map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		wanted, err := render(name, files[name], variables)
		if err != nil {
			return err
		}
		switch wanted := wanted.(type) {
		case table:
			err = h.mergeInto(name, wanted)
		case string:
			if _, absent := h.Dir.Stat(name); absent != nil {
				err = h.write(name, []byte(wanted))
			}
		}
		if err != nil {
			return fmt.Errorf("write ~/%s in the sandbox: %w", name, err)
		}
	}
	return nil
}

// render returns a file's table or text, or nil if nothing is left of it.
func render(name, text string, variables map[string]string) (value any, err error) {
	value = text
	if f, ok := formats[path.Ext(name)]; ok {
		parsed := table{}
		value, err = parsed, f.decode([]byte(text), &parsed)
	}
	if err == nil {
		value, err = expand(value, func(name string) string { return variables[name] })
	}
	if err != nil {
		return nil, fmt.Errorf("the first-run file %s: %w", name, err)
	}
	return value, nil
}

// expand returns nil for what has become empty, so a setting that needs a key is left out when there is none.
func expand(value any, lookup func(string) string) (any, error) {
	switch value := value.(type) {
	case string:
		text, err := shell.Expand(value, lookup)
		if err != nil || text == "" && value != "" {
			return nil, err
		}
		return text, nil
	case []any:
		list := []any{}
		for _, entry := range value {
			if entry, err := expand(entry, lookup); err != nil {
				return nil, err
			} else if entry != nil {
				list = append(list, entry)
			}
		}
		if len(list) == 0 && len(value) > 0 {
			return nil, nil
		}
		return list, nil
	case table:
		expanded := table{}
		for key, entry := range value {
			key, keyErr := shell.Expand(key, lookup)
			if entry, err := expand(entry, lookup); err != nil || keyErr != nil {
				return nil, errors.Join(keyErr, err)
			} else if entry != nil {
				expanded[key] = entry
			}
		}
		if len(expanded) == 0 && len(value) > 0 {
			return nil, nil
		}
		return expanded, nil
	}
	return value, nil
}

func (h Home) mergeInto(name string, wanted table) error {
	f, have := formats[path.Ext(name)], table{}
	data, err := h.Dir.ReadFile(name, f.maxSize)
	if len(bytes.TrimSpace(data)) > 0 {
		err = f.decode(data, &have)
	}
	if err == nil && (have == nil || tooDeep(have, maxDepth)) {
		err = errors.New("it is not a table of settings")
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		h.notef("the sandbox's ~/%s is left as it is, so the agent may ask questions: %.200v", name, err)
		return nil
	}
	if !merge(have, wanted) {
		return nil
	}
	if data, err = f.encode(have); err != nil {
		h.notef("the sandbox's ~/%s is left as it is, so the agent may ask questions: %.200v", name, err)
		return nil
	}
	return h.write(name, data)
}

// maxDepth keeps a file's indentation from growing with the square of its size.
const maxDepth = 32

func tooDeep(value any, levels int) bool {
	var entries []any
	switch value := value.(type) {
	case []any:
		entries = value
	case table:
		entries = slices.Collect(maps.Values(value))
	}
	return levels < 0 || slices.ContainsFunc(entries, func(entry any) bool { return tooDeep(entry, levels-1) })
}

// merge adds to have what it lacks of wanted.
func merge(have, wanted table) (changed bool) {
	for key, value := range wanted {
		switch old := have[key].(type) {
		case table:
			inner, _ := value.(table)
			changed = merge(old, inner) || changed
		case []any:
			entries, _ := value.([]any)
			for _, entry := range entries {
				if !slices.ContainsFunc(old, func(other any) bool { return reflect.DeepEqual(other, entry) }) {
					old = append(old, entry)
					have[key], changed = old, true
				}
			}
		default:
			if _, set := have[key]; !set {
				have[key], changed = value, true
			}
		}
	}
	return changed
}
