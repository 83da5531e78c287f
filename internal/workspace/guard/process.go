// Package guard stands between a guest and a workspace. It is a FUSE file system, in a jailed process,
// that writes ordinary files through and holds the rest: see docs/workspaces.md.
//
// This package starts that process. In it, fusefs turns the kernel's requests into operations on paths,
// enforce decides where each goes, and overlay lays the held writes over the host's files.
package guard

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/jail"
	"github.com/agentbox/agentbox/internal/workspace/guard/enforce"
)

const (
	// patience is how long a guard has to answer, or to finish with the store.
	patience = 10 * time.Second
	// maxEvent allows for a path of the greatest length, in base64.
	maxEvent  = 4 * unix.PathMax
	maxStderr = 4096
)

// Config describes a guard.
type Config = enforce.Config

// Guard is a running guard process.
type Guard struct {
	// Mount is a detached mount of the guarded workspace. If that is one file, it has only that in it.
	Mount *os.File
	cmd   *jail.Cmd
	stdin io.WriteCloser
	done  chan struct{}
	err   error

	mu sync.Mutex
	// flushes are closed in turn, as the guard answers.
	flushes []chan struct{}
}

// Files are what a guard works on.
type Files struct {
	// Workspace and Store are detached mounts, and Lock comes from [held.OpenLock].
	Workspace, Store, Lock *os.File
	// Undo is a detached mount of what [undo.Create] has made. It is needed unless the Config's MaxUndo is zero.
	Undo *os.File
}

// Start starts a guard. report gets each of its events in turn. The program must call Main first thing.
func Start(c Config, files Files, report func(Event)) (_ *Guard, err error) {
	device, mount, err := mountFUSE(c.Path())
	if err != nil {
		return nil, fmt.Errorf("guard %s: %w; load the host's fuse module, or set the annotation io.agentbox.workspace=raw", c.Path(), err)
	}
	stderr := &head{}
	g := &Guard{Mount: mount, done: make(chan struct{}), cmd: jail.Command(jailSpec(c, files, device))}
	g.cmd.Stderr = stderr
	stdin, stdinErr := g.cmd.StdinPipe()
	stdout, err := g.cmd.StdoutPipe()
	if err = errors.Join(stdinErr, err); err == nil {
		err = g.cmd.Start()
	}
	device.Close() // Now the mount fails, and does not hang, once the guard is gone.
	if err != nil {
		mount.Close()
		return nil, fmt.Errorf("start the guard of %s: %w", c.Path(), err)
	}
	g.stdin = stdin
	_ = json.NewEncoder(stdin).Encode(c) // If the guard is gone, the next line says so.
	lines := bufio.NewScanner(stdout)
	lines.Buffer(nil, maxEvent)
	ready := lines.Scan()
	go func() {
		defer close(g.done)
		for lines.Scan() {
			var e Event
			if len(lines.Bytes()) == 0 {
				g.endFlush()
			} else if err := json.Unmarshal(lines.Bytes(), &e); err == nil {
				report(e)
			}
		}
		if lines.Err() != nil {
			_ = g.cmd.Process.Kill() // It fails only if the guard is gone.
		}
		if err := g.cmd.Wait(); err != nil {
			g.err = fmt.Errorf("the guard of %s ended: %s (%w)", c.Path(), strings.TrimSpace(stderr.text.String()), err)
		}
	}()
	if !ready {
		return nil, g.Close()
	}
	return g, nil
}

// mountFUSE returns a FUSE device and the detached mount that it is to serve.
func mountFUSE(source string) (device, mount *os.File, err error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("open /dev/fuse: %w", err)
	}
	device = os.NewFile(uintptr(fd), "/dev/fuse")
	context, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err == nil {
		defer unix.Close(context)
		for key, value := range map[string]string{"fd": strconv.Itoa(fd), "rootmode": "40000", "user_id": "0", "group_id": "0", "subtype": "agentbox"} {
			err = errors.Join(err, unix.FsconfigSetString(context, key, value))
		}
		err = errors.Join(err, unix.FsconfigSetFlag(context, "allow_other"), unix.FsconfigCreate(context))
	}
	if err == nil {
		fd, err = unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC)
	}
	if err != nil {
		device.Close()
		return nil, nil, fmt.Errorf("mount FUSE: %w", err)
	}
	return device, os.NewFile(uintptr(fd), source), nil
}

// head keeps the start of what is written to it.
type head struct{ text bytes.Buffer }

func (h *head) Write(b []byte) (int, error) {
	h.text.Write(b[:min(len(b), maxStderr-h.text.Len())])
	return len(b), nil
}

// Flush returns once all of the guard's events so far have been reported.
func (g *Guard) Flush() error {
	flushed := make(chan struct{})
	g.mu.Lock()
	g.flushes = append(g.flushes, flushed)
	g.mu.Unlock()
	_, _ = g.stdin.Write([]byte{flushRequest}) // It fails only if the guard is ending.
	select {
	case <-flushed:
	case <-g.done:
		g.endFlush()
	case <-time.After(patience):
		return errors.New("a workspace's guard does not answer")
	}
	return nil
}

func (g *Guard) endFlush() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.flushes) > 0 {
		close(g.flushes[0])
		g.flushes = g.flushes[1:]
	}
}

// Wait returns once the guard has ended and its last event has been reported: nil if Close ended it.
func (g *Guard) Wait() error {
	<-g.done
	return g.err
}

// Close has the guard finish, and waits. It may be called more than once.
func (g *Guard) Close() error {
	g.Mount.Close()
	g.stdin.Close()
	defer time.AfterFunc(patience, func() { _ = g.cmd.Process.Kill() }).Stop()
	return g.Wait()
}
