package service

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
)

// Activated returns the socket that systemd has passed to this process, or nil.
func Activated() (*net.UnixListener, error) {
	listeners, err := activation.Listeners()
	if err != nil || len(listeners) == 0 {
		return nil, err
	}
	l, ok := listeners[0].(*net.UnixListener)
	if !ok || len(listeners) > 1 {
		return nil, errors.New("systemd must pass one Unix stream socket, and nothing else; correct agentbox.socket")
	}
	return l, nil
}

// GroupID returns the number of Group.
func GroupID() (uint32, error) {
	group, err := user.LookupGroup(Group)
	if err != nil {
		return 0, fmt.Errorf("%w; `agentbox install` makes it, as does `groupadd --system %s`", err, Group)
	}
	id, err := strconv.ParseUint(group.Gid, 10, 32)
	return uint32(id), err
}

// Listen makes a socket for root and a group, in place of one that an earlier service has left.
func Listen(path string, gid uint32) (*net.UnixListener, error) {
	if conn, err := net.Dial("unix", path); err == nil {
		conn.Close()
		return nil, fmt.Errorf("a service is listening at %s already", path)
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		_ = os.Remove(path) // If it stays, listening fails.
	}
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, err
	}
	// Whoever connects before this is refused by their credentials.
	if err := errors.Join(os.Chown(path, -1, int(gid)), os.Chmod(path, 0o660)); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Serve starts a process for each connection until ctx ends, and leaves those processes running. session is their command
// line, which must lead to Session.
func Serve(ctx context.Context, l *net.UnixListener, session []string) error {
	defer l.Close()
	defer context.AfterFunc(ctx, func() { l.Close() })()
	for {
		conn, err := l.AcceptUnix()
		switch {
		case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
			time.Sleep(100 * time.Millisecond)
			continue
		case err != nil && ctx.Err() != nil:
			return nil
		case err != nil:
			return err
		}
		if err = admit(conn, l.Addr().String()); err == nil {
			err = startSession(conn, session)
		}
		if err != nil {
			_ = json.NewEncoder(conn).Encode(response{Error: err.Error()}) // The client may be gone.
		}
		conn.Close()
	}
}

// admit accepts root and the socket's group, even if the socket's mode lets others connect.
func admit(conn *net.UnixConn, socket string) error {
	who, err := peer(conn)
	if err != nil {
		return err
	}
	info, err := os.Stat(socket)
	if err != nil {
		return err
	}
	if who.UID != 0 && !who.InGroup(info.Sys().(*syscall.Stat_t).Gid) {
		return errNotMember
	}
	return nil
}

func startSession(conn *net.UnixConn, argv []string) error {
	file, err := conn.File()
	if err != nil {
		return err
	}
	defer file.Close()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir, cmd.Stdin, cmd.Stderr, cmd.SysProcAttr = "/", file, os.Stderr, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // It reports to its client.
	return nil
}
