package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// maxKeyLength is beyond any key that could be a misspelling of one of agentbox's.
const maxKeyLength = 100

// domainWords may stand around "agentbox" in a misspelt prefix.
var domainWords = []string{"io", "com", "org", "dev", "net", "x", "run", "oci", "containerd", "v1"}

// selectorValues are what a label such as "workspace" or "egress.allow" says when it is meant for another tool.
var selectorValues = slices.Concat(wordsForAll, wordsForNone, []string{"enabled", "disabled", "review"})

// CheckAnnotations refuses the annotations that are meant for agentbox and would have no effect: those with
// a misspelt prefix, as in "agentbox.io/workspace", and those that are missing from inForce, the
// annotations that the policy was made from.
func CheckAnnotations(annotations, inForce map[string]string) error {
	return checkKeys(annotations, inForce, func(key string, meant meaning) error {
		right := AnnotationPrefix + meant.setting
		switch {
		case key == right:
			return fmt.Errorf(`the pod's annotation %s did not reach agentbox; give the runtime pod_annotations = ["%s*"] in containerd's configuration`, key, AnnotationPrefix)
		case meant.setting != "":
			return fmt.Errorf("the annotation %s would be ignored; write %q", quote(key), right)
		case meant.hasDomain:
			return fmt.Errorf("the annotation %s would be ignored; %s", quote(key), suggestKey(meant.rest, AnnotationPrefix, maps.Keys(setters)))
		}
		return nil
	})
}

// CheckLabels refuses the labels that name one of agentbox's settings, since only annotations count. A label
// that repeats one of inForce, as for a selector, or that is empty, is no mistake.
func CheckLabels(labels, inForce map[string]string) error {
	return checkKeys(labels, inForce, func(key string, meant meaning) error {
		if meant.setting == "" || meant.unprefixed && slices.Contains(selectorValues, strings.ToLower(labels[key])) {
			return nil
		}
		return fmt.Errorf("the label %s would be ignored, since agentbox reads only annotations; set the annotation %q instead "+
			"(if the image has the label, override it with an empty one)", quote(key), AnnotationPrefix+meant.setting)
	})
}

// checkKeys calls check for each entry that says something which inForce does not.
func checkKeys(entries, inForce map[string]string, check func(key string, meant meaning) error) error {
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		value := entries[key]
		meant := readKey(key, value)
		if value != "" && value != inForce[AnnotationPrefix+meant.setting] {
			errs = append(errs, check(key, meant))
		}
	}
	return errors.Join(errs...)
}

// meaning is what the author of a key had in mind.
type meaning struct {
	// setting is empty if the key names none.
	setting string
	// unprefixed says that the key does not mention agentbox.
	unprefixed bool
	// hasDomain says that the key starts with "io" and "agentbox", in some order, and rest is what follows.
	hasDomain bool
	rest      string
}

func readKey(key, value string) (meant meaning) {
	if len(key) > maxKeyLength {
		return meant
	}
	all := words(key)
	for n := 1; n < len(all); n++ {
		name := strings.Join(slices.DeleteFunc(slices.Clone(all[:n]), func(word string) bool { return slices.Contains(domainWords, word) }), "")
		if !isMisspelling(name, "agentbox") {
			continue
		}
		rest := strings.Join(all[n:], ".")
		if prefix := strings.Join(all[:n], ""); prefix == "ioagentbox" || prefix == "agentboxio" {
			meant.hasDomain, meant.rest = true, rest
		}
		for setting := range setters {
			if isMisspelling(rest, setting) {
				return meaning{setting: setting}
			}
		}
	}
	// With no prefix at all, only what no other tool would say counts.
	short, mode := strings.ToLower(trim(key)), WorkspaceMode(strings.ToLower(trim(value)))
	if setters[short] != nil && (all[0] == "egress" || all[0] == "mounts" || slices.Contains([]string{keyPush, keyTools, keyExclusive}, short) ||
		short == "workspace" && (mode == ReadOnly || mode == Review)) {
		meant.setting, meant.unprefixed = short, true
	}
	return meant
}
