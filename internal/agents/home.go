// Package agents gets a sandbox ready for a coding agent, as a [policy.Agent] describes it: its program, its first-run
// settings and the user's own instructions. It writes them to the sandbox's root file system from the host, following
// no link, and so needs nothing of the image.
package agents

import (
	"bytes"
	"errors"
	"fmt"
	"path"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/escape"
)

// Home is the home directory in a sandbox. All in it is the guest's, and so hostile.
type Home struct {
	Dir      beneath.Dir
	UID, GID uint32
	// Notify gets a sentence for the user about each thing that is left out.
	Notify func(string)
}

func (h Home) notef(format string, args ...any) { h.Notify(escape.Text(fmt.Sprintf(format, args...))) }

// put replaces a file or link, and makes the directories on the way. If the guest has put something in the way, it says so.
func (h Home) put(name string, spec beneath.Spec) (written bool, err error) {
	spec.UID, spec.GID = h.UID, h.GID
	err = makeDirs(h.Dir, path.Dir(name), h.UID, h.GID)
	if err == nil {
		err = h.Dir.Replace(name, beneath.TempName(), spec)
	}
	if beneath.Absent(err) || errors.Is(err, unix.EISDIR) {
		h.notef("~/%s is not written, since the sandbox has a link or another file in its way", name)
		return false, nil
	}
	return err == nil, err
}

func (h Home) write(name string, content []byte) error {
	_, err := h.put(name, beneath.Spec{Mode: unix.S_IFREG | 0o600, Content: bytes.NewReader(content)})
	return err
}

func makeDirs(root beneath.Dir, name string, uid, gid uint32) error {
	if name == "." {
		return nil
	}
	if _, err := root.Stat(name); !errors.Is(err, unix.ENOENT) {
		return err
	}
	if err := makeDirs(root, path.Dir(name), uid, gid); err != nil {
		return err
	}
	if err := root.Make(name, beneath.Spec{Mode: unix.S_IFDIR | 0o755, UID: uid, GID: gid}); err != nil {
		return err
	}
	fd, err := root.OpenFD(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return beneath.Chmod(fd, 0o755) // Whatever the caller's umask is.
}
