package vmm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/agentbox/agentbox/vmm/sparse"
)

// pinnedTree keeps open the files that a VM runs from. An upgrade replaces them, and a saved VM can be
// resumed only with the ones that it had.
type pinnedTree struct {
	tree  Tree
	files map[string]*os.File
}

func pin(tree Tree) (_ *pinnedTree, err error) {
	p := &pinnedTree{tree, map[string]*os.File{}}
	defer func() {
		if err != nil {
			p.close()
			err = fmt.Errorf("%w; install agentbox again", err)
		}
	}()
	names := []string{kernelFile, imageFile}
	for _, dir := range programDirs {
		entries, err := os.ReadDir(tree.path(vmmDir, dir))
		if err != nil {
			return nil, err
		}
		for _, e := range entries {
			names = append(names, filepath.Join(vmmDir, dir, e.Name()))
		}
	}
	for _, name := range names {
		if p.files[name], err = os.Open(tree.path(name)); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// isInstalled reports whether the tree still has these very files.
func (p *pinnedTree) isInstalled() bool {
	for name, file := range p.files {
		pinned, pinnedErr := file.Stat()
		installed, err := os.Stat(p.tree.path(name))
		if pinnedErr != nil || err != nil || !os.SameFile(pinned, installed) {
			return false
		}
	}
	return true
}

// copyTo makes a directory a [Tree] with these files.
func (p *pinnedTree) copyTo(ctx context.Context, dir string, progress sparse.Progress) error {
	for name, from := range p.files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		to, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		// QEMU's user must be able to use what is mounted in its jail, whatever the umask.
		if err := errors.Join(sparse.Copy(ctx, to, from, progress), to.Chmod(0o755), to.Close(), os.Chmod(filepath.Dir(path), 0o755)); err != nil {
			return err
		}
	}
	return nil
}

func (p *pinnedTree) close() {
	if p == nil {
		return
	}
	for _, file := range p.files {
		file.Close()
	}
}
