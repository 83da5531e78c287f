// Package service lets members of a group use the agentbox command without sudo.
//
// A client sends its arguments, its environment, its working directory and its standard streams over a Unix socket. The
// service starts a process for each connection, which runs the command as root for the user that the kernel names. Then the
// client sends the signals that it gets, and is sent how the command ended. The service itself holds nothing, so
// commands outlast it.
package service

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/caller"
)

const (
	// Group is the group whose members may use the service.
	Group = "agentbox"
	// DefaultSocket is where it listens.
	DefaultSocket = "/run/agentbox.sock"
)

const (
	// version is the first byte of a connection, and comes with the files. JSON follows it, in both directions.
	version = 1
	// requestFiles counts standard input, output and error, and the working directory.
	requestFiles = 4
	// maxRequest is above what Linux lets a program start with, once that is in base64.
	maxRequest = 16 << 20
)

// request has bytes, since JSON's strings cannot hold every file's name. After it, a client sends numbers of signals.
type request struct {
	Args [][]byte `json:"args"`
	Env  [][]byte `json:"env"`
}

// Result says how a command ended.
type Result struct {
	Status int `json:"status"`
	// Signal is the one that ended it, if any.
	Signal syscall.Signal `json:"signal,omitempty"`
}

type response struct {
	Result
	// Error says why the command was not run.
	Error string `json:"error,omitempty"`
}

func convert[To, From ~string | ~[]byte](list []From) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = To(item)
	}
	return converted
}

func sendRequest(conn *net.UnixConn, r request, fds [requestFiles]int) error {
	if _, _, err := conn.WriteMsgUnix([]byte{version}, unix.UnixRights(fds[:]...), nil); err != nil {
		return err
	}
	return json.NewEncoder(conn).Encode(r)
}

func receiveFiles(conn *net.UnixConn) (files []*os.File, err error) {
	first, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4*requestFiles))
	_, n, _, _, err := conn.ReadMsgUnix(first, control)
	if err != nil {
		return nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:n]) // What cannot be read is missing below.
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "the caller's file"))
		}
	}
	if first[0] != version || len(files) != requestFiles {
		return nil, errors.New("the request is not one that this version of agentbox makes; use the agentbox command that was installed with the service")
	}
	return files, nil
}

// readRequest also returns the decoder for what follows.
func readRequest(from io.Reader) (r request, rest *json.Decoder, err error) {
	limited := &io.LimitedReader{R: from, N: maxRequest}
	rest = json.NewDecoder(limited)
	if err := rest.Decode(&r); limited.N == 0 {
		return r, nil, fmt.Errorf("the arguments and the environment are over the limit of %d MiB", maxRequest>>20)
	} else if err != nil {
		return r, nil, fmt.Errorf("read the request: %w", err)
	}
	return r, rest, nil
}

// peer returns the user at the other end, as they were when the connection was made.
func peer(conn *net.UnixConn) (who caller.Caller, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return who, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		var cred *unix.Ucred
		if cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err != nil {
			return
		}
		const maxGroups = 65536
		groups, size := make([]uint32, maxGroups), uint32(4*maxGroups)
		if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
			err = errno
			return
		}
		who = caller.Caller{UID: cred.Uid, GID: cred.Gid, Groups: groups[:size/4]}
	})
	return who, errors.Join(controlErr, err)
}
