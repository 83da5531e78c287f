package agent

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// From linux/connector.h and linux/cn_proc.h.
const (
	connectorProc  = 1 // both the index and the value of the process connector
	connectorSize  = 20
	procListen     = 1
	procEventExec  = 2
	procEventStart = unix.NLMSG_HDRLEN + connectorSize
	procEventTGID  = procEventStart + 20
)

// maxBacklog is how many events may be waiting for the host before programs are only counted.
const maxBacklog = 1024

// watchPrograms tells the host of each program that a container's process executes.
func watchPrograms(events *events) error {
	socket, err := subscribeToExecs()
	if err != nil {
		return err
	}
	go func() {
		report := func(p *api.Program) { events.add(&api.Event{Event: &api.Event_Program{Program: p}}) }
		message, scratch := make([]byte, 256), make([]byte, 4096)
		for missed := uint32(0); ; {
			n, err := socket.Read(message)
			var program *api.Program
			switch {
			case errors.Is(err, unix.ENOBUFS):
				missed++ // The kernel does not say how many it dropped.
			case err != nil:
				warn("watch for new programs", err)
				return
			case n < procEventTGID+4 || binary.NativeEndian.Uint32(message[procEventStart:]) != procEventExec:
			default:
				if program, err = describe(binary.NativeEndian.Uint32(message[procEventTGID:]), scratch); err != nil {
					missed++
				}
			}
			if events.backlog() >= maxBacklog {
				if program != nil {
					missed++
				}
				continue
			}
			if missed > 0 {
				report(&api.Program{Missed: missed})
				missed = 0
			}
			if program != nil {
				report(program)
			}
		}
	}()
	return nil
}

func subscribeToExecs() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_CONNECTOR)
	if err != nil {
		return nil, err
	}
	request := struct {
		unix.NlMsghdr
		Index, Value, Seq, Ack uint32
		Len, Flags             uint16
		Operation, Events      uint32
	}{Index: connectorProc, Value: connectorProc, Len: 8, Operation: procListen, Events: procEventExec}
	request.NlMsghdr = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.NLMSG_DONE}
	data, err := binary.Append(nil, binary.NativeEndian, request)
	err = errors.Join(err,
		unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: connectorProc}),
		unix.Sendto(fd, data, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "process events"), nil
}

// describe returns nil for a process outside every container, and fails for one that is gone.
func describe(pid uint32, scratch []byte) (*api.Program, error) {
	// Plain system calls, since this races with the process, and runs for every one.
	read := func(name string) []byte {
		fd, err := unix.Open(fmt.Sprintf("/proc/%d/%s", pid, name), unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil
		}
		defer unix.Close(fd)
		n, _ := unix.Read(fd, scratch)
		return scratch[:max(n, 0)]
	}
	p := &api.Program{Pid: pid}
	args := bytes.Clone(read("cmdline"))
	cgroup := read("cgroup")
	if len(cgroup) > 0 && !scanAfter(cgroup, "0::/container-", &p.Container) {
		return nil, nil
	}
	status := read("status")
	if !scanAfter(status, "\nPPid:", &p.Parent) || !scanAfter(status, "\nUid:", &p.Uid) {
		return nil, unix.ESRCH
	}
	if len(args) == 0 {
		// It has exited, which leaves only its name.
		args, _, _ = bytes.Cut(bytes.TrimPrefix(status, []byte("Name:\t")), []byte("\n"))
		args = bytes.Clone(args)
	}
	p.Args = bytes.Split(bytes.TrimSuffix(args, []byte{0}), []byte{0})
	p.Args = p.Args[:min(len(p.Args), api.MaxProgramArgs)]
	return p, nil
}

// scanAfter reads the number that follows a label.
func scanAfter(text []byte, label string, number *uint32) bool {
	_, rest, _ := bytes.Cut(text, []byte(label))
	rest = bytes.TrimLeft(rest, " \t")
	digits := rest[:len(rest)-len(bytes.TrimLeft(rest, "0123456789"))]
	value, err := strconv.ParseUint(string(digits), 10, 32)
	*number = uint32(value)
	return err == nil
}
