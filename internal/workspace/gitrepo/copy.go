package gitrepo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

// objectFile matches loose objects and packs, and none of the files that point elsewhere or stand in for them.
var objectFile = lazyregexp.New(`^objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[a-z]+-[0-9a-f]+\.(pack|idx))$`)

// Copy is a bare repository of agentbox's own making, with the objects that the guest sees. git runs
// in it as the owner of the host's repository.
type Copy struct {
	// Guest and Host are the refs as each side has them.
	Guest, Host Refs
	dir         string
	// origin is the host's git directory. git gets it open, since a guest could put a link on the way to a nested one.
	origin *os.File
	owner  beneath.Info
}

// originPath is where git finds the origin, which is the first of its extra files.
const originPath = "/proc/self/fd/3"

// Files are the two sides of a workspace.
type Files struct {
	// Root is the workspace's path, Host what is there, and Held the files that only the guest has.
	Root       string
	Host, Held beneath.Dir
	Guest      beneath.View
}

// Open copies the repository in one of the host's git directories. Close removes the copy.
func Open(store Files, gitDir string) (_ *Copy, err error) {
	c := &Copy{Guest: ReadRefs(store.Guest, gitDir), Host: ReadRefs(store.Host, gitDir)}
	for i, id := range ReadStashes(store.Guest, gitDir) {
		c.Guest["stashes/"+strconv.Itoa(i)] = id
	}
	if _, err := store.Host.Stat(path.Join(gitDir, "reftable")); err == nil {
		return nil, errors.New("the repository keeps its refs in a reftable, which agentbox cannot read; `agentbox apply` still works")
	}
	fd, err := store.Host.OpenFD(gitDir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	c.origin = os.NewFile(uintptr(fd), filepath.Join(store.Root, gitDir))
	if c.owner, err = beneath.StatFD(fd); err == nil {
		c.dir, err = os.MkdirTemp("", "agentbox-git-")
	}
	if err != nil {
		return nil, errors.Join(err, c.origin.Close())
	}
	if err = c.fill(store, gitDir); err == nil {
		err = os.Chown(c.dir, int(c.owner.Uid), int(c.owner.Gid))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("copy the guest's commits: %w", err), c.Close())
	}
	return c, nil
}

func (c *Copy) fill(store Files, gitDir string) error {
	to, err := beneath.OpenDir(c.dir)
	if err != nil {
		return err
	}
	defer to.Close()
	put := func(name string, spec beneath.Spec) error {
		spec.Mode, spec.UID, spec.GID = unix.S_IFREG|0o644, c.owner.Uid, c.owner.Gid
		dir := beneath.Spec{Mode: unix.S_IFDIR | 0o755, UID: spec.UID, GID: spec.GID}
		for i, letter := range name {
			if letter == '/' {
				_ = to.Make(name[:i], dir) // It is there already, or else the next step fails.
			}
		}
		return to.Make(name, spec)
	}
	config, refs := "[core]\nbare = true\ncommitGraph = false\nmultiPackIndex = false\n", ""
	for i, id := range c.Guest.Tips() {
		refs += fmt.Sprintf("%s refs/tips/%d\n", id, i)
	}
	if gitobject.FormatOf(store.Host, gitDir) == gitobject.SHA256 {
		config += "repositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
	}
	files := map[string]string{
		"HEAD": "ref: refs/heads/none\n", "refs/.keep": "", "config": config, "packed-refs": refs,
		"objects/info/alternates": originPath + "/objects\n",
	}
	if shallow, err := store.Guest.ReadFile(path.Join(gitDir, "shallow"), MaxPackedRefs); err == nil {
		files["shallow"] = string(shallow)
	}
	for name, text := range files {
		if err := put(name, beneath.Spec{Content: strings.NewReader(text)}); err != nil {
			return err
		}
	}
	return beneath.Walk(store.Held, path.Join(gitDir, "objects"), false, func(file string, kind uint32) error {
		name := strings.TrimPrefix(file, gitDir+"/")
		if kind != unix.S_IFREG || !objectFile.MatchString(name) {
			return nil
		}
		spec, done, err := beneath.Copy(store.Held, file)
		defer done()
		if err != nil {
			return err
		}
		return put(name, spec)
	})
}

// Close removes the copy.
func (c *Copy) Close() error { return errors.Join(os.RemoveAll(c.dir), c.origin.Close()) }

// git runs git on a git directory, with no hooks and none of this process's environment.
func (c *Copy) git(ctx context.Context, gitDir, input string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "git", slices.Concat([]string{
		"--git-dir=" + gitDir, "--no-replace-objects", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false",
	}, args)...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stdin, cmd.Stderr = "/", strings.NewReader(input), &stderr
	cmd.ExtraFiles = []*os.File{c.origin}
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "GIT_NO_LAZY_FETCH=1", "GIT_ALLOW_PROTOCOL=file"}
	credential := &syscall.Credential{Uid: c.owner.Uid, Gid: c.owner.Gid}
	if owner, err := user.LookupId(strconv.Itoa(int(c.owner.Uid))); err == nil {
		groups, _ := owner.GroupIds() // Without them, git says what it cannot read.
		for _, group := range groups {
			if id, err := strconv.ParseUint(group, 10, 32); err == nil {
				credential.Groups = append(credential.Groups, uint32(id))
			}
		}
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: credential, Setsid: true}
	out, err := cmd.Output()
	if err != nil {
		said := strings.ReplaceAll(stderr.String(), originPath, c.origin.Name())
		return "", fmt.Errorf("git: %w: %s", err, audit.Printable(strings.Join(strings.Fields(said), " ")))
	}
	return string(out), nil
}
