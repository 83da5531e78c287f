package policy

// DefaultConfigPath is where the host's configuration is, unless the runtime's
// options say otherwise.
const DefaultConfigPath = "/etc/agentbox/config.toml"

// MaxConfigSize bounds the host's configuration.
const MaxConfigSize = 4 * mib

// Config is the host's configuration. Make one with [ParseConfig].
type Config struct {
	VM VMConfig
}

// VMConfig is the [vm] table.
type VMConfig struct {
	// AllowEmulation lets a VM be emulated where KVM cannot boot it.
	AllowEmulation bool
	// CPUs, Memory and Disk size a VM for which nothing else does.
	CPUs         int
	Memory, Disk Size
}

// ParseConfig reads the host's configuration from TOML. Empty data gives the
// defaults. An error starts with name and the line at fault.
func ParseConfig(name string, data []byte) (*Config, error) {
	root, err := parseTOML(name, data)
	if err != nil {
		return nil, err
	}
	c := &Config{VM: VMConfig{CPUs: 2, Memory: 2 * gib, Disk: 16 * gib}}
	if err := root.table(fields{"vm": c.VM.read}); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *VMConfig) read(v value) error {
	return v.table(fields{
		"allow_emulation": scalar(&c.AllowEmulation, parseBool),
		"cpus":            scalar(&c.CPUs, parseCPUs),
		"memory":          scalar(&c.Memory, func(s string) (Size, error) { return parseSize(s, minMemory) }),
		"disk":            scalar(&c.Disk, func(s string) (Size, error) { return parseSize(s, minDisk) }),
	})
}
