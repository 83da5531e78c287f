package share

import (
	"fmt"
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// MakeMountPoint makes sure that path exists in a root file system, as the container will resolve
// it. The guest cannot do that for itself when the host keeps its root read-only.
func (s *Source) MakeMountPoint(path string, isDir bool) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("make the mount point %s: %w", path, err)
		}
	}()
	// SecureJoin follows the image's links as the container would. The Root then stops any that
	// changed in between from leading outside.
	resolved, err := securejoin.SecureJoin(s.Path, path)
	if err != nil {
		return err
	}
	name, err := filepath.Rel(s.Path, resolved)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(s.procPath())
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Lstat(name); err == nil {
		return nil
	}
	if isDir {
		return root.MkdirAll(name, 0o755)
	}
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	return f.Close()
}
