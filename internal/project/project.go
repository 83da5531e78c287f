// Package project reads what a checkout asks of its sandbox, in agentbox.toml and in a devcontainer's file, and remembers
// what each user has accepted of that. A checkout is hostile until then.
package project

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/distribution/reference"

	"github.com/agentbox/agentbox/policy"
)

// File is the name of a project's own policy, at the top of its checkout.
const File = "agentbox.toml"

const maxFileSize = 256 << 10

// Config is what a project asks for. Errors about it quote the checkout, so escape them.
type Config struct {
	policy.Project
	// Dir is the checkout.
	Dir string
	// Devcontainer is the file that Image comes from, if that is not File.
	Devcontainer string
	// Note says why a devcontainer gives no image.
	Note string
	// digest is File's, or empty if there is none.
	digest string
}

// IsEmpty reports whether there is nothing to accept.
func (c *Config) IsEmpty() bool { return c.Image == "" && c.Setup == "" && len(c.Annotations) == 0 }

// Load reads the project in dir, for a host with that configuration. Unless an image is wanted, no devcontainer is looked at.
func Load(dir string, host *policy.Config, wantImage bool) (*Config, error) {
	root, err := os.OpenRoot(dir) // A link out of the checkout could put another file's lines in an error.
	if err != nil {
		return nil, err
	}
	defer root.Close()
	c := &Config{Dir: dir}
	data, err := readFile(root, File)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = checkSpelling(root)
	case err == nil:
		c.digest = fmt.Sprintf("%x", sha256.Sum256(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))))
		c.Project, err = host.ParseProject(File, data)
	}
	source := File
	if err == nil && c.Image == "" && wantImage {
		err = c.readDevcontainer(root)
		source = c.Devcontainer
	}
	if err != nil {
		return nil, err
	}
	if _, err := reference.ParseNormalizedNamed(c.Image); err != nil && c.Image != "" {
		return nil, fmt.Errorf("%s: %.200q is not the name of an image; write one like \"debian:13\", with no variable in it", source, c.Image)
	}
	return c, nil
}

// checkSpelling refuses to pass over a file that was meant as File, since it may have a deny list.
func checkSpelling(root *os.Root) error {
	entries, err := fs.ReadDir(root.FS(), ".")
	for _, e := range entries {
		if e.Name() == File {
			return fmt.Errorf("%s is a link that leads nowhere; mend it or remove it", File)
		} else if strings.EqualFold(e.Name(), File) {
			return fmt.Errorf("rename %s to %s", e.Name(), File)
		}
	}
	return err
}

// readFile returns a regular file without its byte order mark.
func readFile(root *os.Root, name string) ([]byte, error) {
	f, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("%s must be a file inside the checkout that you can read: %w", name, err)
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fmt.Errorf("%s is not a regular file", name), err)
	}
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than the limit of %d KiB", name, maxFileSize>>10)
	}
	return bytes.TrimPrefix(data, []byte("\ufeff")), err
}
