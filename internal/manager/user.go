package manager

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

const (
	passwdFile, groupFile, shadowFile = "etc/passwd", "etc/group", "etc/shadow"
	sudoersFile                       = "etc/sudoers.d/agentbox"
	maxAccountFile                    = 4 << 20
)

// User is who a process runs as.
type User struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups,omitempty"`
	// Name is empty if the uid has no account.
	Name string `json:"name,omitempty"`
	Home string `json:"home"`
}

// Root is the guest's superuser.
var Root = User{Name: "root", Home: "/root"}

func (u User) runtimeUser() specs.User {
	return specs.User{UID: u.UID, GID: u.GID, AdditionalGids: u.Groups}
}

// LookupUser finds a user, given as in [Spec], among the sandbox's accounts.
func (s *Sandbox) LookupUser(ctx context.Context, name string) (User, error) {
	root, err := s.OpenRoot(ctx)
	if err != nil {
		return User{}, err
	}
	defer root.Close()
	return lookupUser(root, name)
}

func (s *Sandbox) resolveUser(ctx context.Context) error {
	root, err := s.mountRoot(ctx)
	if err != nil {
		return err
	}
	defer root.Close()
	if s.Spec.Account == "" {
		s.User, err = lookupUser(root, cmp.Or(s.Spec.User, s.Image.User))
		return err
	}
	if s.User, err = ensureAccount(root, s.Spec.User, s.Spec.Account); err != nil {
		return fmt.Errorf("give the user %s an account in the image %s: %w", s.Spec.User, s.Spec.Image, err)
	}
	for _, m := range s.Spec.Mounts {
		err = errors.Join(err, openWayTo(root, m.Destination, s.User))
	}
	return err
}

// openWayTo lets a user pass through the image's directories above a mount, such as another account's home.
func openWayTo(root beneath.Dir, destination string, u User) error {
	for dir := path.Dir(path.Clean("/" + destination)); dir != "/" && u.UID != 0; dir = path.Dir(dir) {
		if info, err := root.Stat(dir[1:]); err == nil && info.IsDir() && info.Uid != u.UID && info.Mode&0o011 != 0o011 {
			if err := chmod(root, dir[1:], uint32(info.Mode)|0o011); err != nil {
				return err
			}
		}
	}
	return nil
}

// readAccountFile takes a file that is missing for an empty one.
func readAccountFile(root beneath.Dir, name string) ([]byte, error) {
	data, err := root.ReadFile(name, maxAccountFile)
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	return data, err
}

func readAccounts(root beneath.Dir) (passwd, group []byte, err error) {
	if passwd, err = readAccountFile(root, passwdFile); err == nil {
		group, err = readAccountFile(root, groupFile)
	}
	return passwd, group, err
}

func lookupUser(root beneath.Dir, name string) (User, error) {
	passwd, group, err := readAccounts(root)
	if err != nil {
		return User{}, err
	}
	found, err := user.GetExecUser(name, &user.ExecUser{Home: "/"}, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		return User{}, fmt.Errorf("the sandbox has no user %q: %w", name, err)
	}
	u := User{UID: uint32(found.Uid), GID: uint32(found.Gid), Home: found.Home}
	accounts, _ := user.ParsePasswdFilter(bytes.NewReader(passwd), func(a user.User) bool { return a.Uid == found.Uid })
	if len(accounts) > 0 {
		u.Name = accounts[0].Name
	}
	groups, _ := user.ParseGroupFilter(bytes.NewReader(group), func(g user.Group) bool { return u.Name != "" && slices.Contains(g.List, u.Name) })
	u.Groups = []uint32{u.GID}
	for _, g := range groups {
		u.Groups = append(u.Groups, uint32(g.Gid))
	}
	return u, nil
}

// ensureAccount gives a "uid:gid" what it lacks of an account, a group, a home and the right to use sudo.
func ensureAccount(root beneath.Dir, ids, name string) (User, error) {
	u, err := lookupUser(root, ids)
	if err != nil {
		return u, err
	}
	if u.Name == "" {
		if u.Name, u.Home, err = addAccount(root, u, name); err != nil {
			return u, err
		}
	}
	// A system account, such as nobody, has a directory that is not its own.
	if u.Home = path.Clean(u.Home); u.UID != 0 && !strings.HasPrefix(u.Home, "/home/") || u.Home == "/" || !path.IsAbs(u.Home) {
		if info, err := root.Stat(strings.TrimPrefix(u.Home, "/")); err != nil || info.Uid != u.UID || u.Home == "/" {
			u.Home = "/home/" + name
		}
	}
	home := u.Home[1:]
	if err := errors.Join(makeDirs(root, path.Dir(home), Root), makeDirs(root, home, u)); err != nil || u.UID == 0 {
		return u, err
	}
	// The variables that name the sandbox's CA must get through too.
	sudoers := fmt.Sprintf("Defaults:#%d !env_reset, always_set_home\n#%[1]d ALL=(ALL:ALL) NOPASSWD: ALL\n", u.UID)
	return u, WriteFile(root, sudoersFile, []byte(sudoers), 0o440, Root)
}

func addAccount(root beneath.Dir, u User, name string) (_, home string, err error) {
	passwd, group, err := readAccounts(root)
	if err != nil {
		return "", "", err
	}
	hasEntry := func(file []byte) bool { return bytes.Contains(append([]byte("\n"), file...), []byte("\n"+name+":")) }
	if hasEntry(passwd) || hasEntry(group) {
		name += fmt.Sprint(u.UID)
	}
	home, shell := "/home/"+name, "/bin/sh"
	if u.UID == 0 {
		name, home = Root.Name, Root.Home
	}
	for _, bash := range []string{"bin/bash", "usr/bin/bash"} {
		if _, err := root.Stat(bash); err == nil {
			shell = "/" + bash
		}
	}
	err = appendLine(root, passwdFile, fmt.Sprintf("%s:x:%d:%d::%s:%s", name, u.UID, u.GID, home, shell))
	if groups, _ := user.ParseGroupFilter(bytes.NewReader(group), func(g user.Group) bool { return uint32(g.Gid) == u.GID }); len(groups) == 0 {
		err = errors.Join(err, appendLine(root, groupFile, fmt.Sprintf("%s:x:%d:", name, u.GID)))
	}
	if _, absent := root.Stat(shadowFile); absent == nil {
		err = errors.Join(err, appendLine(root, shadowFile, name+":*:::::::")) // PAM, and so sudo, refuses an account without it.
	}
	return name, home, err
}

func appendLine(root beneath.Dir, name, line string) error {
	data, err := readAccountFile(root, name)
	if err != nil {
		return err
	}
	if len(data) > 0 && !bytes.HasSuffix(data, []byte("\n")) {
		data = append(data, '\n')
	}
	mode, owner := uint32(0o644), Root
	if info, err := root.Stat(name); err == nil {
		mode, owner = uint32(info.Mode)&0o777, User{UID: info.Uid, GID: info.Gid}
	}
	return WriteFile(root, name, append(data, line+"\n"...), mode, owner)
}

// WriteFile replaces a file beneath a [Sandbox.OpenRoot], and makes the directories on the way, all for owner. name has
// no leading slash. It follows no link.
func WriteFile(root beneath.Dir, name string, content []byte, mode uint32, owner User) error {
	if err := makeDirs(root, path.Dir(name), owner); err != nil {
		return err
	}
	return root.Replace(name, beneath.TempName(), beneath.Spec{Mode: unix.S_IFREG | mode, UID: owner.UID, GID: owner.GID, Content: bytes.NewReader(content)})
}

func makeDirs(root beneath.Dir, name string, owner User) error {
	if name == "." {
		return nil
	}
	if err := makeDirs(root, path.Dir(name), owner); err != nil {
		return err
	}
	err := root.Make(name, beneath.Spec{Mode: unix.S_IFDIR | 0o755, UID: owner.UID, GID: owner.GID})
	if errors.Is(err, unix.EEXIST) {
		return nil
	} else if err != nil {
		return err
	}
	return chmod(root, name, 0o755) // Against the caller's umask.
}

func chmod(root beneath.Dir, name string, mode uint32) error {
	fd, err := root.OpenFD(name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return beneath.Chmod(fd, mode)
}
