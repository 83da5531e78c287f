// Package hostconfig reads the host's configuration from disk.
package hostconfig

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/agentbox/agentbox/policy"
)

// Load reads the configuration at path. An empty path means
// [policy.DefaultConfigPath], and only there does a missing file mean the
// defaults: a mistyped path must not drop the host's settings.
func Load(path string) (*policy.Config, error) {
	name := cmp.Or(path, policy.DefaultConfigPath)
	data, err := read(name)
	if err != nil && (path != "" || !errors.Is(err, fs.ErrNotExist)) {
		return nil, fmt.Errorf("read the host's configuration: %w", err)
	}
	return policy.ParseConfig(name, data)
}

// read returns enough of a file for the parser to tell if it is too large.
func read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, int64(policy.MaxConfigSize)+1))
}
