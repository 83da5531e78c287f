package project

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/util/atomicfile"
)

const trustVersion = 1

// TrustStore is a directory with a file for each user and checkout, which says what that user accepted there last.
type TrustStore string

// HostTrust is this host's.
const HostTrust TrustStore = paths.State + "/trust"

// Accepted is a file of the store.
type Accepted struct {
	Version int    `json:"v"`
	UID     uint32 `json:"uid"`
	Dir     string `json:"dir"`
	// Digest is the SHA-256 of agentbox.toml with LF line ends, and Image the devcontainer's.
	Digest string `json:"sha256,omitempty"`
	Image  string `json:"devcontainer_image,omitempty"`
	// Grants are what was shown.
	Grants []Grant `json:"grants"`
}

// restrictions are the keys without which a sandbox may do more.
var restrictions = []string{"egress.deny", "egress.mode", "git.push", "mcp.tools", "mounts.hide", "mounts.protect", "workspace", "ttl", "idle"}

// Covers reports whether the project may be applied. One that asks for nothing may, unless it has dropped a restriction.
func (a Accepted) Covers(c *Config) bool {
	if c.IsEmpty() {
		return !slices.ContainsFunc(a.Grants, func(g Grant) bool { return slices.Contains(restrictions, g.Key) })
	}
	return a.Version != 0 && a.Digest == c.digest && (c.Devcontainer == "" || a.Image == c.Image)
}

func (s TrustStore) path(uid uint32, dir string) string {
	return filepath.Join(string(s), fmt.Sprintf("%d-%x.json", uid, sha256.Sum256([]byte(dir))))
}

// Get returns what a user has accepted in a checkout, which is the zero Accepted if nothing.
func (s TrustStore) Get(uid uint32, dir string) (a Accepted, err error) {
	file := s.path(uid, dir)
	data, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return a, nil
	} else if err != nil {
		return a, err
	}
	if err := json.Unmarshal(data, &a); err != nil || a.Version < 1 {
		return Accepted{}, fmt.Errorf("%s is damaged; run `agentbox trust --revoke`, and then `agentbox trust`", file)
	}
	if a.Version > trustVersion {
		return Accepted{}, fmt.Errorf("%s is of version %d; upgrade agentbox, or run `agentbox trust --revoke`", file, a.Version)
	}
	return a, nil
}

// Accept records that a user has seen the grants of a project, as it was when it was loaded.
func (s TrustStore) Accept(uid uint32, c *Config, grants []Grant) error {
	a := Accepted{Version: trustVersion, UID: uid, Dir: c.Dir, Digest: c.digest, Grants: grants}
	if c.Devcontainer != "" {
		a.Image = c.Image
	} else if before, err := s.Get(uid, c.Dir); err == nil { // The devcontainer may not have been looked at.
		a.Image = before.Image
	}
	data, err := json.Marshal(a)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(s.path(uid, c.Dir), data, 0o600)
}

// Revoke forgets what a user has accepted in a checkout, if anything.
func (s TrustStore) Revoke(uid uint32, dir string) error {
	if err := os.Remove(s.path(uid, dir)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
