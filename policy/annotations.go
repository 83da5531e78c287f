package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// AnnotationPrefix starts the key of every annotation that agentbox reads.
const AnnotationPrefix = "io.agentbox."

const (
	keyAllow        = "egress.allow"
	keyAllowPrivate = "egress.allow-private"
	keyDeny         = "egress.deny"

	maxAnnotationSize = 1 * mib
)

// settings holds the parsed value of every annotation.
type settings struct {
	allow, allowPrivate, deny []*rule
	vm                        VMRequest
}

// setters parses each annotation, by its key without the prefix.
var setters = map[string]func(s *settings, value string) error{
	keyAllow:        func(s *settings, v string) (err error) { s.allow, err = parseRules(v, publicList); return },
	keyAllowPrivate: func(s *settings, v string) (err error) { s.allowPrivate, err = parseRules(v, privateList); return },
	keyDeny:         func(s *settings, v string) (err error) { s.deny, err = parseRules(v, denyList); return },
	"vm.cpus":       func(s *settings, v string) (err error) { s.vm.CPUs, err = parseCPUs(v); return },
	"vm.memory":     func(s *settings, v string) (err error) { s.vm.Memory, err = parseSize(v, minMemory); return },
	"vm.disk":       func(s *settings, v string) (err error) { s.vm.Disk, err = parseSize(v, minDisk); return },
}

// parseAnnotations reports every bad annotation, not only the first.
func parseAnnotations(annotations map[string]string) (*settings, error) {
	var (
		s    settings
		errs []error
	)
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		// A key that is ours but for its case or a stray space is refused
		// rather than skipped: it may be a deny list.
		if strings.HasPrefix(strings.ToLower(trim(key)), AnnotationPrefix) {
			errs = append(errs, s.annotate(key, annotations[key]))
		}
	}
	return &s, errors.Join(errs...)
}

func (s *settings) annotate(key, value string) error {
	set, known := setters[strings.TrimPrefix(key, AnnotationPrefix)]
	if !known {
		short := strings.TrimPrefix(strings.ToLower(trim(key)), AnnotationPrefix)
		return fmt.Errorf("unknown annotation %s; %s", quote(key), suggest(short, AnnotationPrefix, maps.Keys(setters)))
	}
	if Size(len(value)) > maxAnnotationSize {
		return fmt.Errorf("annotation %s: the value has %d bytes and the limit is %s", key, len(value), maxAnnotationSize)
	}
	if err := set(s, value); err != nil {
		return fmt.Errorf("annotation %s: %w", key, err)
	}
	return nil
}
