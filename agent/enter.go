package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

// maxAccountFile bounds what is read of /etc/passwd and /etc/group.
const maxAccountFile = 4 << 20

// files is an operation on a thread that has its container's view of the file system, and its user's rights.
type files struct {
	*operation
	account account
	// path is the operation's, made absolute.
	path string
	// users and groups are the container's files of those names, split into fields.
	users, groups func() [][]string
}

// account is a user of a container.
type account struct {
	specs.User
	name, home string
}

// inContainer runs work on such a thread. The guest is not saved meanwhile, except while work is in [files.waiting].
func (o *operation) inContainer(work func(*files) error) error {
	main, err := o.agent.process(o.container.id)
	if err != nil {
		return err
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", main.pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	o.agent.fileUsers.enter()
	defer o.agent.fileUsers.leave()
	return onOwnThread(func() error {
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
			return fmt.Errorf("enter the container: %w", err)
		}
		unix.Umask(0o022)
		f := &files{operation: o, users: accountFile("/etc/passwd"), groups: accountFile("/etc/group")}
		if err := f.becomeUser(); err != nil {
			return err
		}
		f.path = f.resolve(o.Path)
		return work(f)
	})
}

// onOwnThread runs work on a thread that ends with it.
func onOwnThread(work func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // The main thread cannot end, and /proc/self is its view.
			defer runtime.UnlockOSThread()
			result <- onOwnThread(work)
			return
		}
		result <- work()
	}()
	return <-result
}

// accountFile reads the file when it is first needed. An image need not have it.
func accountFile(name string) func() [][]string {
	return sync.OnceValue(func() (lines [][]string) {
		f, _, err := openRegular(name, unix.O_RDONLY)
		if err != nil {
			return nil
		}
		defer f.Close()
		text, _ := io.ReadAll(io.LimitReader(f, maxAccountFile))
		for line := range strings.Lines(string(text)) {
			if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) >= 4 {
				lines = append(lines, fields)
			}
		}
		return lines
	})
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 31)
	return uint32(id), err == nil
}

// findAccount looks a name or a number up. An empty name stands for own.
func findAccount(name string, own specs.User, users, groups func() [][]string) (account, error) {
	a := account{User: own, home: "/"}
	uid, numeric := parseID(name)
	if name == "" {
		uid, numeric = own.UID, true
	}
	i := slices.IndexFunc(users(), func(fields []string) bool {
		id, ok := parseID(fields[2])
		return ok && len(fields) >= 6 && (numeric && id == uid || !numeric && fields[0] == name)
	})
	if i < 0 {
		if !numeric && name != "root" {
			return a, failure{unix.EINVAL, fmt.Sprintf("the image has no user %q; leave the user out, or name one that is in its /etc/passwd", name)}
		}
		if name != "" {
			a.User = specs.User{UID: uid, GID: uid}
		}
		return a, nil
	}
	fields := users()[i]
	a.name, a.home = fields[0], path.Join("/", fields[5])
	if name == "" {
		return a, nil
	}
	a.User = specs.User{Umask: own.Umask}
	a.UID, _ = parseID(fields[2])
	a.GID, _ = parseID(fields[3])
	for _, group := range groups() {
		if gid, ok := parseID(group[2]); ok && slices.Contains(strings.Split(group[3], ","), a.name) {
			a.AdditionalGids = append(a.AdditionalGids, gid)
		}
	}
	return a, nil
}

// becomeUser changes only this thread, and only for access to files.
func (f *files) becomeUser() (err error) {
	if f.account, err = findAccount(f.User, f.defaults.User, f.users, f.groups); err != nil {
		return err
	}
	if home := lookupEnv(f.defaults.Env, "HOME"); f.account.UID == f.defaults.User.UID && path.IsAbs(home) {
		f.account.home = home
	}
	var groups []int
	for _, gid := range f.account.AdditionalGids {
		groups = append(groups, int(gid))
	}
	return errors.Join(unix.Setgroups(groups), unix.Setfsgid(int(f.account.GID)), unix.Setfsuid(int(f.account.UID)))
}

func lookupEnv(env []string, name string) string {
	for _, variable := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(variable, name+"="); ok {
			return value
		}
	}
	return ""
}

// resolve makes a path absolute.
func (f *files) resolve(name string) string {
	switch {
	case path.IsAbs(name):
		return path.Clean(name)
	case name == "~" || strings.HasPrefix(name, "~/"):
		return path.Join(f.account.home, name[1:])
	case f.defaults.Cwd != "/":
		return path.Join("/", f.defaults.Cwd, name)
	}
	if _, err := os.Stat(f.account.home); err != nil { // System users have homes that do not exist.
		return path.Join("/", name)
	}
	return path.Join(f.account.home, name)
}

// waiting runs something that waits for the host, or for events, and touches no file.
func (f *files) waiting(wait func() error) error {
	f.agent.fileUsers.leave()
	defer f.agent.fileUsers.enter()
	return wait()
}

// fileUsers are the agent's threads that are using a container's files. Freezing its cgroup does not stop those.
type fileUsers struct {
	users *semaphore.Weighted
	mu    sync.Mutex
	held  bool
}

const allFileUsers = 1 << 30

func newFileUsers() *fileUsers { return &fileUsers{users: semaphore.NewWeighted(allFileUsers)} }

func (u *fileUsers) enter() { _ = u.users.Acquire(context.Background(), 1) } // The context never ends.
func (u *fileUsers) leave() { u.users.Release(1) }

// hold returns once there are none, and admits none until release.
func (u *fileUsers) hold(ctx context.Context) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.held && u.users.Acquire(ctx, allFileUsers) != nil {
		return errors.New("an operation on its files is taking too long; try again when that is done")
	}
	u.held = true
	return nil
}

func (u *fileUsers) release() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.held {
		u.users.Release(allFileUsers)
	}
	u.held = false
}
