package gitrepo

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

func (c *Copy) exportDir() string { return filepath.Join(c.dir, "export") }

// Export makes a git directory that has some commits, without their history or any other object, and opens it. It lasts
// until Close. The objects go through git's transport, which names each by its content.
func (c *Copy) Export(ctx context.Context, f gitobject.Format, commits ...string) (beneath.Dir, error) {
	format := map[gitobject.Format]string{gitobject.SHA1: "sha1", gitobject.SHA256: "sha256"}[f]
	if _, err := c.git(ctx, c.exportDir(), "", "init", "--quiet", "--bare", "--template=", "--object-format="+format); err != nil {
		return beneath.Dir{}, err
	}
	args := []string{"-c", "protocol.version=2", "-c", "fetch.unpackLimit=1", "-c", "gc.auto=0", "-c", "maintenance.auto=false",
		"fetch", "--quiet", "--depth=1", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--", c.dir}
	for i, id := range commits {
		if !objectID.MatchString(id) {
			return beneath.Dir{}, fmt.Errorf("%.100q is not the hash of a commit", id)
		}
		args = append(args, fmt.Sprintf("%s:refs/tips/%d", id, i))
	}
	if len(commits) > 0 {
		if _, err := c.git(ctx, c.exportDir(), "", args...); err != nil {
			return beneath.Dir{}, err
		}
	}
	dir, err := beneath.OpenDir(c.dir)
	if err != nil {
		return beneath.Dir{}, err
	}
	defer dir.Close()
	return dir.Sub(filepath.Base(c.exportDir()))
}

// IndexExport gives the exported directory the index of one of its commits. Bound the size of that commit's tree first.
func (c *Copy) IndexExport(ctx context.Context, commit gitobject.ID) error {
	_, err := c.git(ctx, c.exportDir(), "", "read-tree", commit.String())
	return err
}
