// Package caller says who typed the command that is running: this process's own user, the one who ran sudo, or the one
// whom `agentbox serve` runs it for. Whatever depends on that user's settings runs as that user, and never as root.
package caller

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// The variables in which a command finds the caller that Pass describes.
const (
	groupsVariable = "AGENTBOX_CALLER_GROUPS"
	envPrefix      = "AGENTBOX_CALLER_ENV_"
)

// Caller is a user, with the environment that they typed the command in.
type Caller struct {
	UID, GID uint32
	Groups   []uint32
	Env      []string
}

// Get returns the caller of this process.
func Get() (Caller, error) {
	if os.Geteuid() != 0 || os.Getenv("SUDO_UID") == "" {
		groups, err := os.Getgroups()
		c := Caller{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid()), Env: os.Environ()}
		for _, id := range groups {
			c.Groups = append(c.Groups, uint32(id))
		}
		return c, err
	}
	ids := parseIDs([]string{os.Getenv("SUDO_UID"), os.Getenv("SUDO_GID")})
	if len(ids) != 2 {
		return Caller{}, fmt.Errorf("SUDO_UID and SUDO_GID are %q and %q, which name no user; unset them", os.Getenv("SUDO_UID"), os.Getenv("SUDO_GID"))
	}
	c := Caller{UID: ids[0], GID: ids[1]}
	if groups, passed := os.LookupEnv(groupsVariable); passed {
		c.Groups = parseIDs(strings.Fields(groups))
		for _, entry := range os.Environ() {
			if own, ok := strings.CutPrefix(entry, envPrefix); ok {
				c.Env = append(c.Env, own)
			}
		}
	} else {
		c.Env = environmentBeforeSudo()
		// A user from a directory service may not be found, and then has only the one group.
		if u, err := user.LookupId(os.Getenv("SUDO_UID")); err == nil {
			groups, _ := u.GroupIds()
			c.Groups = parseIDs(groups)
		}
	}
	if c.Env == nil {
		c.Env = []string{"HOME=" + c.Home(), "PATH=" + os.Getenv("PATH")}
	}
	return c, nil
}

func parseIDs(words []string) (ids []uint32) {
	for _, word := range words {
		if id, err := strconv.ParseUint(word, 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	return ids
}

// Pass returns root's environment for a command that is run for c, in which Get returns c. The caller's variables are
// there under other names, so that none acts on a program of root's.
func (c Caller) Pass(root []string) []string {
	env := slices.DeleteFunc(slices.Clone(root), func(entry string) bool {
		return strings.HasPrefix(entry, "SUDO_") || strings.HasPrefix(entry, envPrefix)
	})
	env = append(env, fmt.Sprint("SUDO_UID=", c.UID), fmt.Sprint("SUDO_GID=", c.GID), groupsVariable+"="+strings.Trim(fmt.Sprint(c.Groups), "[]"))
	if u, err := user.LookupId(fmt.Sprint(c.UID)); err == nil {
		env = append(env, "SUDO_USER="+u.Username)
	}
	for _, entry := range c.Env {
		env = append(env, envPrefix+entry)
	}
	return env
}

// InGroup reports whether the caller has a group's rights.
func (c Caller) InGroup(gid uint32) bool { return c.GID == gid || slices.Contains(c.Groups, gid) }

// Getenv returns one of the caller's own variables.
func (c Caller) Getenv(name string) (value string) {
	for _, entry := range c.Env {
		if rest, ok := strings.CutPrefix(entry, name+"="); ok {
			value = rest
		}
	}
	return value
}

// Home returns the caller's home directory, or "/" if they have none.
func (c Caller) Home() string {
	if home := c.Getenv("HOME"); filepath.IsAbs(home) {
		return home
	}
	if u, err := user.LookupId(fmt.Sprint(c.UID)); err == nil {
		return u.HomeDir
	}
	return "/"
}

// LookPath finds a program on the caller's PATH. It passes over relative entries, where a sandbox may have written.
func (c Caller) LookPath(program string) (string, error) {
	for _, dir := range filepath.SplitList(c.Getenv("PATH")) {
		if path, err := exec.LookPath(filepath.Join(dir, program)); err == nil && filepath.IsAbs(dir) {
			return path, nil
		}
	}
	return "", &exec.Error{Name: program, Err: exec.ErrNotFound}
}

// Command is [exec.CommandContext] for a program on the caller's PATH, which runs as the caller and in their environment.
func (c Caller) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	path, err := c.LookPath(program)
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Err, cmd.Env, cmd.SysProcAttr = err, slices.Clone(c.Env), &syscall.SysProcAttr{}
	if int(c.UID) != os.Geteuid() {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: c.UID, Gid: c.GID, Groups: c.Groups}
	}
	return cmd
}
