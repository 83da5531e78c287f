package agents

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// The limits are ten times what the largest agent needs. A sparse file could otherwise fill the host's disk.
const (
	maxProgramBytes = 4 << 30
	maxProgramFiles = 500_000
)

// pack writes a tree's directories, files and links as a tar archive. That is inert on the host, whatever a guest put there.
func pack(w io.Writer, tree beneath.Dir) error {
	archive, names, size, count := tar.NewWriter(w), map[beneath.ID]string{}, uint64(0), 0
	err := beneath.Walk(tree, ".", false, func(name string, _ uint32) error {
		info, err := tree.Stat(name)
		if err != nil {
			return err
		}
		header := &tar.Header{Name: name, Mode: 0o644}
		switch first, seen := names[info.ID()]; {
		case info.IsDir():
			header.Typeflag = tar.TypeDir
		case info.IsLink():
			header.Typeflag = tar.TypeSymlink
			header.Linkname, err = tree.Readlink(name)
		case !info.IsRegular():
			return nil
		case seen:
			header.Typeflag, header.Linkname = tar.TypeLink, first
		default:
			header.Typeflag, header.Size, names[info.ID()], size = tar.TypeReg, int64(info.Size), name, size+info.Size
		}
		if info.Mode&0o111 != 0 {
			header.Mode = 0o755
		}
		if count++; size > maxProgramBytes || count > maxProgramFiles {
			return fmt.Errorf("the package has more than %d GiB or %d files; put it in the image instead", maxProgramBytes>>30, maxProgramFiles)
		}
		if err == nil {
			err = archive.WriteHeader(header)
		}
		if err != nil || header.Size == 0 {
			return err
		}
		f, err := tree.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		_, err = io.CopyN(archive, f, header.Size)
		return err
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

// unpack fills an empty directory from what pack wrote, for root.
func unpack(tree beneath.Dir, r io.Reader) error {
	for archive := tar.NewReader(r); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch name := path.Clean(header.Name); header.Typeflag {
		case tar.TypeDir:
			err = makeDirs(tree, name, 0, 0)
		case tar.TypeSymlink:
			err = tree.Make(name, beneath.Spec{Mode: unix.S_IFLNK, Target: header.Linkname})
		case tar.TypeLink:
			err = tree.Link(header.Linkname, name)
		default:
			err = tree.Make(name, beneath.Spec{Mode: unix.S_IFREG | uint32(header.Mode&0o755), Content: archive})
		}
		if err != nil {
			return err
		}
	}
}
