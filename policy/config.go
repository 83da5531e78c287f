package policy

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// DefaultConfigPath is where the host's configuration is, unless the runtime's
// options say otherwise.
const DefaultConfigPath = "/etc/agentbox/config.toml"

// MaxConfigSize bounds each file of the host's configuration.
const MaxConfigSize = 4 * mib

// Config is the host's configuration. Make one with [ParseConfig].
type Config struct {
	VM      VMConfig
	Network NetworkConfig
	Audit   AuditConfig
	Ask     AskConfig
	Mounts  MountsConfig
	API     APIConfig
	// DefaultImage is the image of "agentbox run" when neither a flag nor the project names one.
	DefaultImage string

	defaultProfile string
	limits         limits
	presets        map[string]Preset
	profiles       map[string]*profile
	secrets        map[string]*Secret
	agents         map[string]Agent // those that a file defines or changes
	templates      map[string]Template
}

// VMConfig is the [vm] table.
type VMConfig struct {
	// AllowEmulation lets a VM be emulated where KVM cannot boot it.
	AllowEmulation bool
	// CPUs, Memory and Disk size a VM for which nothing else does.
	CPUs         int
	Memory, Disk Size
	// Pool is how many VMs of that size are kept ready.
	Pool int
}

// NetworkConfig is the [network] table.
type NetworkConfig struct {
	// Proxy, if not nil, carries TCP connections to public addresses.
	Proxy *url.URL
	// ExtraCA lists files of certificates that are trusted besides the host's
	// roots when a server is verified.
	ExtraCA []string
}

// AuditConfig is the [audit] table.
type AuditConfig struct {
	// Sink is where records are also sent: "syslog", the absolute path of a Unix
	// socket, or "" for nowhere.
	Sink string
	// FileReads also logs the files that a guest opens for reading in a workspace.
	FileReads bool
}

// MountsConfig is the [mounts] table.
type MountsConfig struct {
	// EngineRoots are directories, besides the usual ones, where an engine keeps its volumes.
	EngineRoots []string
}

// File is a file of configuration. Name is for messages.
type File struct {
	Name string
	Data []byte
}

// ParseConfig reads the host's configuration from TOML. Empty data gives the
// defaults. An error starts with the name of the file and the line at fault.
//
// Drop-ins may define presets, secrets and agents. Of two with one name, the later file's
// counts, and data comes last.
func ParseConfig(name string, data []byte, dropIns ...File) (*Config, error) {
	c := &Config{
		VM:       VMConfig{CPUs: 2, Memory: 2 * gib, Disk: 16 * gib},
		presets:  builtinPresets(),
		profiles: map[string]*profile{},
		secrets:  map[string]*Secret{},
		agents:   map[string]Agent{},

		DefaultImage: DefaultImage,
		templates:    map[string]Template{},
		API:          APIConfig{MaxSandboxes: defaultMaxSandboxes},
	}
	// The sections are read in this order, since each may name what those before
	// it define.
	sections := []struct {
		key    string
		read   func(value) error
		dropIn bool
		found  []value
	}{
		{key: "presets", read: named(c.readPreset), dropIn: true},
		{key: "secrets", read: named(c.readSecret), dropIn: true},
		{key: "agents", read: named(c.readAgent), dropIn: true},
		{key: "default_image", read: scalar(&c.DefaultImage, parseImage)},
		{key: "profiles", read: named(c.readProfile)},
		{key: "default_profile", read: scalar(&c.defaultProfile, c.parseDefaultProfile)},
		{key: "limits", read: c.readLimits},
		{key: "vm", read: c.VM.read},
		{key: "network", read: c.Network.read},
		{key: "audit", read: c.Audit.read},
		{key: "ask", read: c.Ask.read},
		{key: "mounts", read: c.Mounts.read},
		{key: "templates", read: named(c.readTemplate)},
		{key: "api", read: c.API.read},
	}
	for n, file := range append(dropIns[:len(dropIns):len(dropIns)], File{name, data}) {
		known := fields{}
		for i := range sections {
			if s := &sections[i]; s.dropIn || n == len(dropIns) {
				known[s.key] = func(v value) error { s.found = append(s.found, v); return nil }
			}
		}
		root, err := parseTOML(file.Name, file.Data)
		if err != nil {
			return nil, err
		}
		if err := root.table(known); err != nil {
			return nil, err
		}
	}
	for _, s := range sections {
		for _, v := range s.found {
			if err := s.read(v); err != nil {
				return nil, err
			}
		}
		if s.key == "presets" {
			c.deriveInstallPresets()
		}
	}
	most := c.limits.maxVM
	c.VM.CPUs, c.VM.Memory, c.VM.Disk = atMost(c.VM.CPUs, most.CPUs), atMost(c.VM.Memory, most.Memory), atMost(c.VM.Disk, most.Disk)
	return c, nil
}

func (c *Config) parseDefaultProfile(text string) (string, error) {
	names, err := source{cfg: c}.profileNames(text)
	if len(names) > 1 {
		return "", errors.New("name one profile")
	}
	return strings.Join(names, ""), err
}

func (c *VMConfig) read(v value) error {
	return v.table(fields{
		"allow_emulation": scalar(&c.AllowEmulation, parseBool),
		"cpus":            scalar(&c.CPUs, parseCPUs),
		"memory":          scalar(&c.Memory, parseMemory),
		"disk":            scalar(&c.Disk, parseDisk),
		"pool":            scalar(&c.Pool, parsePool),
	})
}

func (c *NetworkConfig) read(v value) error {
	return v.table(fields{
		"proxy":    scalar(&c.Proxy, parseProxy),
		"extra_ca": array(&c.ExtraCA, parseAbsolutePath),
	})
}

// parseProxy does not quote its input, which may hold a password.
func parseProxy(text string) (*url.URL, error) {
	text = trim(text)
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || len(u.Path) > 1 {
		return nil, errors.New(`not the URL of a proxy; write one like "http://proxy.corp.example:3128"`)
	}
	return u, nil
}

func (c *AuditConfig) read(v value) error {
	return v.table(fields{"sink": scalar(&c.Sink, parseSink), "file_reads": scalar(&c.FileReads, parseBool)})
}

func (c *MountsConfig) read(v value) error {
	return v.table(fields{"engine_roots": array(&c.EngineRoots, parseAbsolutePath)})
}

func parseSink(text string) (string, error) {
	text = trim(text)
	if strings.EqualFold(text, "syslog") {
		return "syslog", nil
	}
	path, err := parseAbsolutePath(strings.TrimPrefix(text, "unix:"))
	if err != nil {
		return "", fmt.Errorf(`%s is not a sink; write "syslog", or a socket like "unix:///run/audit.sock"`, quote(text))
	}
	return path, nil
}
