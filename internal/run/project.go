package run

import (
	"context"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/workspace/protect"
)

// systemDirs would cover the image's own, or are shared by everyone on the host.
var systemDirs = []string{
	"/", "/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib64", "/opt", "/proc", "/root", "/run", "/sbin", "/sys", "/tmp",
	"/usr", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local", "/usr/sbin", "/var", "/var/lib", "/var/tmp",
}

// Project is the directory that a sandbox works on. Its paths are absolute, have no links, and are the same in the guest.
type Project struct {
	// Root is the top of the checkout, or the working directory if that is in none.
	Root string
	// Dir is the working directory.
	Dir string
	// Repository is the git directory of a linked worktree or a submodule, which lies outside Root. Otherwise it is empty.
	Repository string
	// UID and GID own Root.
	UID, GID uint32
	// Head is the commit that is checked out, if there is one.
	Head string

	owner caller.Caller
}

// FindProject returns the project that dir is in.
func FindProject(ctx context.Context, who caller.Caller, dir string) (p Project, err error) {
	if dir, err = filepath.Abs(dir); err == nil {
		p.Dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return p, fmt.Errorf("find the working directory: %w; change to your project's", err)
	}
	if !utf8.ValidString(p.Dir) {
		return p, fmt.Errorf("the path %q is not UTF-8, which containerd needs; rename the directory", p.Dir)
	}
	if p.UID, p.GID, err = ownerOf(p.Dir); err != nil {
		return p, err
	}
	homes := homesOf(who, p.UID)
	if what := tooWide(p.Dir, homes); what != "" {
		return p, fmt.Errorf("%s is %s, and a sandbox could read and change all of it; change to a project's directory, or make one", escape.Text(p.Dir), what)
	}
	p.Root = checkoutOf(p.Dir, homes)
	if p.UID, p.GID, err = ownerOf(p.Root); err != nil {
		return p, err
	}
	// git refuses a repository that is another user's, and it must not read one as root.
	if p.owner = who; who.UID != p.UID {
		p.owner = caller.Caller{UID: p.UID, GID: p.GID, Env: []string{"PATH=" + os.Getenv("PATH")}}
	}
	p.Head = p.git(ctx, "", "rev-parse", "--quiet", "--verify", "HEAD")
	p.Repository, err = repositoryOf(p.Root)
	return p, err
}

func ownerOf(dir string) (uid, gid uint32, err error) {
	var info syscall.Stat_t
	if err := syscall.Stat(dir, &info); err != nil {
		return 0, 0, &os.PathError{Op: "stat", Path: dir, Err: err}
	}
	return info.Uid, info.Gid, nil
}

func homesOf(who caller.Caller, owner uint32) (homes []string) {
	all := []string{who.Home()}
	for _, uid := range []uint32{who.UID, owner} {
		if account, err := user.LookupId(strconv.Itoa(int(uid))); err == nil {
			all = append(all, account.HomeDir)
		}
	}
	for _, home := range all {
		if resolved, err := filepath.EvalSymlinks(home); err == nil && filepath.IsAbs(resolved) {
			homes = append(homes, resolved)
		}
	}
	return homes
}

// tooWide says what a directory is, if it cannot be a project.
func tooWide(dir string, homes []string) string {
	switch {
	case slices.Contains(homes, dir) && dir != "/":
		return "a home directory"
	case slices.Contains(systemDirs, dir):
		return "a system directory"
	case slices.ContainsFunc(homes, func(home string) bool { return beneath.Within(home, dir) }):
		return "above a home directory"
	}
	return ""
}

// checkoutOf looks no further up than a project could be, so a repository of dotfiles in a home directory does not count.
func checkoutOf(dir string, homes []string) string {
	for top := dir; tooWide(top, homes) == ""; top = filepath.Dir(top) {
		if _, err := os.Lstat(filepath.Join(top, ".git")); err == nil {
			return top
		}
	}
	return dir
}

// repositoryOf believes a .git file only if the repository has a place for this worktree. Otherwise a downloaded
// directory could have any repository of the user's mounted.
func repositoryOf(root string) (string, error) {
	host, err := beneath.OpenDir("/")
	if err != nil {
		return "", err
	}
	defer host.Close()
	if _, isFile := protect.Pointer(host, root); !isFile {
		return "", nil
	}
	own, common := protect.GitDirOf(host, root)
	if beneath.Within(common, root) {
		return "", nil
	}
	back, _ := host.ReadFile(filepath.Join(".", own, "gitdir"), 1<<16) // Only a linked worktree has it.
	linked := strings.TrimRight(string(back), "\r\n")
	if !filepath.IsAbs(linked) {
		linked = filepath.Join(own, linked)
	}
	linked, _ = filepath.EvalSymlinks(linked) // If it is gone, it is not this one.
	if linked == filepath.Join(root, ".git") && filepath.Dir(own) == filepath.Join(common, "worktrees") {
		return common, nil
	}
	for parent := filepath.Dir(root); parent != "/"; parent = filepath.Dir(parent) {
		if super, _ := protect.GitDirOf(host, parent); own == common && beneath.Within(own, filepath.Join(super, "modules")) {
			return common, nil
		}
	}
	return "", fmt.Errorf("%s names the repository %s, which has no record of it as a worktree or a submodule; "+
		"run `git worktree repair` there, or work in a clone", escape.Text(filepath.Join(root, ".git")), escape.Text(common))
}
