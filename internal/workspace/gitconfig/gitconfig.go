// Package gitconfig compares and edits git's configuration files key by key. Lines that are not
// edited keep their bytes, comments included.
package gitconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/go-git/gcfg/v2"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// MaxSize bounds a file that is worth parsing.
const MaxSize = 1 << 20

// Key names a variable. Section and Name are in lower case. The zero Key has, as its values, the
// lines that could not be parsed.
type Key struct {
	Section    string `json:"section"`
	Subsection string `json:"subsection,omitempty"`
	Name       string `json:"name"`
}

func (k Key) String() string {
	switch {
	case k == Key{}:
		return "(unreadable lines)"
	case k.Subsection == "":
		return k.Section + "." + k.Name
	}
	return k.Section + "." + k.Subsection + "." + k.Name
}

func (k Key) section() Key { return Key{Section: k.Section, Subsection: k.Subsection} }

type lineKind int

const (
	comment lineKind = iota
	header
	variable
)

type line struct {
	kind lineKind
	raw  string
	// key has no Name for a header.
	key   Key
	value string
}

// end keeps a line from running on into the next.
func (l *line) end() {
	if !strings.HasSuffix(l.raw, "\n") {
		l.raw += "\n"
	}
	if strings.HasSuffix(l.raw, "\\\n") || strings.HasSuffix(l.raw, "\\\r\n") {
		l.raw += "\n"
	}
}

// File is a configuration file.
type File struct{ lines []line }

// Parse never fails: see [Key].
func Parse(data []byte) *File {
	f := &File{}
	var section Key
	text, marked := strings.CutPrefix(string(data), "\ufeff")
	if marked {
		f.lines = append(f.lines, line{raw: "\ufeff"})
	}
	for text != "" {
		l := next(text, section)
		if l.kind == header {
			section = l.key
		} else if strings.HasPrefix(strings.TrimSpace(l.raw), "[") {
			section = Key{}
		}
		f.lines, text = append(f.lines, l), text[len(l.raw):]
	}
	return f
}

// next reads a line with its continuations, or only the header if a variable follows it on the line.
func next(text string, section Key) line {
	end := lineEnd(text, 0)
	raw := text[:end]
	switch bare := strings.TrimSpace(raw); {
	case bare == "" || bare[0] == '#' || bare[0] == ';':
		return line{raw: raw}
	case bare[0] == '[':
		for _, candidate := range []string{raw, raw[:strings.Index(raw, "]")+1], raw[:strings.LastIndex(raw, "]")+1]} {
			if e, ok := lastEvent(candidate); ok && e.Key == "" && e.HasSubsection == (e.Subsection != "") {
				return line{kind: header, raw: candidate, key: Key{Section: strings.ToLower(e.Section), Subsection: e.Subsection}}
			}
		}
	case section != Key{}:
		for range 100 {
			if e, ok := lastEvent("[s]\n" + text[:end]); ok && e.Key != "" {
				if section.Name = strings.ToLower(e.Key); e.BlankValue {
					e.Value = "true"
				}
				return line{kind: variable, raw: text[:end], key: section, value: e.Value}
			}
			if !strings.HasSuffix(strings.TrimRight(text[:end], "\r\n"), `\`) || end == len(text) {
				break
			}
			end = lineEnd(text, end)
		}
	}
	return line{kind: variable, raw: raw, value: strings.TrimSpace(raw)}
}

func lineEnd(text string, from int) int {
	if i := strings.IndexByte(text[from:], '\n'); i >= 0 {
		return from + i + 1
	}
	return len(text)
}

// lastEvent parses text that must be complete: it must not swallow a header that follows it.
func lastEvent(text string) (last gcfg.Event, ok bool) {
	var events []gcfg.Event
	text = strings.TrimSuffix(text, "\n") + "\n[end]\n"
	err := gcfg.ReadWithOptions(strings.NewReader(text), gcfg.WithCallback(func(e gcfg.Event) error {
		events = append(events, e)
		return nil
	}))
	n := len(events)
	if err != nil || n < 2 || events[n-1].Section != "end" || events[n-1].Key != "" {
		return last, false
	}
	last = events[n-2]
	return last, sectionName.MatchString(last.Section) && variableName.MatchString(last.Key)
}

// git takes only these, where gcfg takes any letter.
var (
	sectionName  = lazyregexp.New(`^[A-Za-z0-9.-]+$`)
	variableName = lazyregexp.New(`^([A-Za-z][A-Za-z0-9-]*)?$`)
)

// All returns the values of each key, in order.
func (f *File) All() map[Key][]string {
	all := map[Key][]string{}
	for _, l := range f.lines {
		if l.kind == variable {
			all[l.key] = append(all[l.key], l.value)
		}
	}
	return all
}

var (
	escapeValue = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\t", `\t`, "\b", `\b`)
	escapeName  = strings.NewReplacer(`\`, `\\`, `"`, `\"`)
)

// Set gives a key, which must not be the zero one, exactly these values.
func (f *File) Set(key Key, values []string) {
	var added []line
	for _, value := range values {
		text := escapeValue.Replace(value)
		if strings.ContainsAny(text, " #;\r") {
			text = `"` + text + `"`
		}
		added = append(added, line{kind: variable, raw: fmt.Sprintf("\t%s = %s\n", key.Name, text), key: key, value: value})
	}
	isKey := func(l line) bool { return l.kind == variable && l.key == key }
	at := slices.IndexFunc(f.lines, isKey)
	if at < 0 && len(added) == 0 {
		return
	}
	if at < 0 {
		at = f.endOf(key.section())
	}
	f.lines = slices.Insert(slices.DeleteFunc(f.lines, isKey), at, added...)
	if at > 0 {
		f.lines[at-1].end()
	}
	if at > 0 && f.lines[at-1].kind == header && (at == len(f.lines) || f.lines[at].kind == header) {
		f.lines = slices.Delete(f.lines, at-1, at)
	}
}

// endOf returns the place after the last line of a section, which it adds if there is none.
func (f *File) endOf(section Key) int {
	for i, l := range slices.Backward(f.lines) {
		if l.kind != comment && l.key.section() == section {
			return i + 1
		}
	}
	raw := "[" + section.Section + "]\n"
	if section.Subsection != "" {
		raw = fmt.Sprintf("[%s \"%s\"]\n", section.Section, escapeName.Replace(section.Subsection))
	}
	if n := len(f.lines); n > 0 {
		f.lines[n-1].end()
	}
	f.lines = append(f.lines, line{kind: header, raw: raw, key: section})
	return len(f.lines)
}

// Bytes returns the file's text.
func (f *File) Bytes() (text []byte) {
	for _, l := range f.lines {
		text = append(text, l.raw...)
	}
	return text
}

// Change is a key whose values differ between two files.
type Change struct {
	Key      Key
	From, To []string
}

// Diff returns the changes that lead from one file to another, in the order of the second.
func Diff(from, to *File) (changes []Change) {
	before, after, seen := from.All(), to.All(), map[Key]bool{}
	if maps.EqualFunc(before, after, slices.Equal) {
		return nil
	}
	for _, l := range slices.Concat(to.lines, from.lines) {
		if k := l.key; l.kind == variable && !seen[k] {
			if seen[k] = true; !slices.Equal(before[k], after[k]) {
				changes = append(changes, Change{k, before[k], after[k]})
			}
		}
	}
	return changes
}

// Merge makes changes that were made to an older version of the file. It fails, and changes nothing,
// if one of their keys has since been given other values.
func (f *File) Merge(changes []Change) error {
	now := f.All()
	for _, c := range changes {
		if c.Key == (Key{}) || !slices.Equal(now[c.Key], c.From) && !slices.Equal(now[c.Key], c.To) {
			return fmt.Errorf("%s cannot be merged with the host's", c.Key)
		}
	}
	for _, c := range changes {
		f.Set(c.Key, c.To)
	}
	return nil
}
