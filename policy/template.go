package policy

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// DefaultTemplate is the one that a program gets if it names none.
	DefaultTemplate     = "base"
	defaultMaxSandboxes = 32
	maxMaxSandboxes     = 10000
)

// APIConfig is the [api] table.
type APIConfig struct {
	// MaxSandboxes bounds those that the API has running, without its pools.
	MaxSandboxes int
}

// Template is a [templates.NAME] table: a kind of sandbox that programs may create.
type Template struct {
	Name, Image string
	// User is who commands run as, if that is not the image's user.
	User string
	// Annotations have its profile and its size.
	Annotations map[string]string
	// Pool is how many are kept ready.
	Pool int
	// PauseAfter is how long one may be idle, and DeleteAfter how long it may be paused. Zero means for ever.
	PauseAfter, DeleteAfter time.Duration
}

func (c *APIConfig) read(v value) error {
	return v.table(fields{"max_sandboxes": scalar(&c.MaxSandboxes, func(text string) (int, error) {
		n, err := strconv.Atoi(trim(text))
		if err != nil || n < 1 || n > maxMaxSandboxes {
			return 0, fmt.Errorf("%s is not a number from 1 to %d", quote(text), maxMaxSandboxes)
		}
		return n, nil
	})})
}

func (c *Config) readTemplate(name string, v value) error {
	t := Template{Name: name, Annotations: map[string]string{}}
	word := func(text string) (string, error) { return trim(text), nil }
	annotation := func(key string) func(value) error {
		return func(v value) error {
			text, err := v.joined()
			if err != nil {
				return err
			}
			if err := setters[key].set(&settings{}, text, source{cfg: c}); err != nil {
				return v.errorf("%w", err)
			}
			t.Annotations[AnnotationPrefix+key] = text
			return nil
		}
	}
	err := v.table(fields{
		"image":        scalar(&t.Image, word),
		"user":         scalar(&t.User, word),
		"profile":      annotation(keyProfile),
		"cpus":         annotation("vm.cpus"),
		"memory":       annotation("vm.memory"),
		"disk":         annotation("vm.disk"),
		"pool":         scalar(&t.Pool, parsePool),
		"pause_after":  scalar(&t.PauseAfter, parseDuration),
		"delete_after": scalar(&t.DeleteAfter, parseDuration),
	})
	if err == nil && t.Image == "" {
		err = v.errorf(`it needs an image, as in image = "debian:13"`)
	}
	c.templates[name] = t
	return err
}

// Template returns the template with a name, in any letter case. Unless it is defined, DefaultTemplate is the default image.
func (c *Config) Template(name string) (Template, bool) {
	t, ok := c.templates[strings.ToLower(trim(name))]
	if !ok && strings.EqualFold(trim(name), DefaultTemplate) {
		return Template{Name: DefaultTemplate, Image: c.DefaultImage, Annotations: map[string]string{}}, true
	}
	t.Annotations = maps.Clone(t.Annotations)
	return t, ok
}

// TemplateNames returns the names of all templates, in order.
func (c *Config) TemplateNames() []string {
	names := append(slices.Collect(maps.Keys(c.templates)), DefaultTemplate)
	slices.Sort(names)
	return slices.Compact(names)
}
