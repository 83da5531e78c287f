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

const maxAnnotationSize = 1 * mib

// parseAnnotations reports every bad annotation, not only the first.
func parseAnnotations(cfg *Config, annotations map[string]string) (*settings, error) {
	var (
		s    settings
		errs []error
	)
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		// A key that is ours but for its case or a stray space is refused
		// rather than skipped: it may be a deny list.
		if hasPrefix(key) {
			errs = append(errs, s.annotate(cfg, key, annotations[key]))
		}
	}
	others := maps.Clone(annotations)
	maps.DeleteFunc(others, func(key, _ string) bool { return hasPrefix(key) })
	return &s, errors.Join(append(errs, CheckAnnotations(others, annotations))...)
}

func hasPrefix(key string) bool {
	return strings.HasPrefix(strings.ToLower(trim(key)), AnnotationPrefix)
}

func (s *settings) annotate(cfg *Config, key, value string) error {
	short := strings.TrimPrefix(key, AnnotationPrefix)
	setting, known := setters[short]
	switch {
	case !known:
		short = strings.TrimPrefix(strings.ToLower(trim(key)), AnnotationPrefix)
		return fmt.Errorf("unknown annotation %s; %s", quote(key), suggestKey(short, AnnotationPrefix, maps.Keys(setters)))
	case cfg.limits.onlyProfiles && short != keyProfile:
		return fmt.Errorf("annotation %s: this host accepts only %s, since limits.annotations is false", key, AnnotationPrefix+keyProfile)
	case Size(len(value)) > maxAnnotationSize:
		return fmt.Errorf("annotation %s: the value has %d bytes and the limit is %s", key, len(value), maxAnnotationSize)
	}
	if err := setting.set(s, value, source{cfg: cfg, name: short}); err != nil {
		return fmt.Errorf("annotation %s: %w", key, err)
	}
	return nil
}
