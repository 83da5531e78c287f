package policy

import (
	"fmt"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// Project is what a checkout's agentbox.toml says.
type Project struct {
	// Image and Setup are empty if it names none. Setup is a command for the shell.
	Image, Setup string
	// Annotations are its other keys, with [AnnotationPrefix]. As annotations they are held to the host's limits, and
	// can grant nothing that takes a profile of the host's.
	Annotations map[string]string
}

// plainSetup and setupTable match the two uses of the key "setup", of which TOML allows a file only one.
var (
	plainSetup = lazyregexp.New(`(?m)^\x{feff}?[ \t]*setup[ \t]*=[ \t]*["']`)
	setupTable = lazyregexp.New(`(?m)^\x{feff}?[ \t]*(setup\.|\[setup\])`)
)

// ParseProject reads a project's own policy for a host that c configures. It has a profile's keys, "image", and
// "setup" or "setup.command". An error starts with the name of the file.
func (c *Config) ParseProject(name string, data []byte) (Project, error) {
	root, err := parseTOML(name, data)
	if err != nil && plainSetup.Match(data) && setupTable.Match(data) {
		return Project{}, fmt.Errorf(`%w; TOML cannot have setup = "…" beside other keys of setup, so write setup.command = "…"`, err)
	} else if err != nil {
		return Project{}, err
	}
	p := Project{Annotations: map[string]string{}}
	known := fields{"image": onlyString(&p.Image), "setup.command": onlyString(&p.Setup)}
	if _, isTable := root.raw.(map[string]any)["setup"].(map[string]any); !isTable {
		known["setup"] = onlyString(&p.Setup)
	}
	for key, setting := range setters {
		known[key] = func(v value) error {
			text, err := v.joined()
			if err != nil {
				return err
			}
			if err := setting.set(new(settings), text, source{cfg: c, name: key}); err != nil {
				return v.errorf("%w", err)
			}
			p.Annotations[AnnotationPrefix+key] = text
			return nil
		}
	}
	known[keyProfile] = func(v value) error {
		return v.errorf("a project cannot name the host's profiles; write the keys out, or pass -a profile=NAME")
	}
	if err := root.dottedTable("", known); err != nil {
		return Project{}, err
	}
	if _, err := New(c, Sandbox{Annotations: p.Annotations, HostNetwork: true}); err != nil {
		return Project{}, fmt.Errorf("%s: %w", name, err)
	}
	return p, nil
}

// onlyString reads a string that no other key has given. A shell would take the CR of a file's line ends for a letter.
func onlyString(dst *string) func(value) error {
	return func(v value) error {
		text, ok := v.raw.(string)
		switch {
		case !ok || strings.ContainsRune(text, 0):
			return v.errorf(`must be one string; between """ it can have several lines`)
		case *dst != "":
			return v.errorf("repeated key")
		}
		*dst = strings.TrimSpace(strings.ReplaceAll(text, "\r\n", "\n"))
		return nil
	}
}
