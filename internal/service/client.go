package service

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// SocketVariable names another socket than DefaultSocket.
const SocketVariable = "AGENTBOX_SOCKET"

var errNotMember = errors.New("this needs root or the group " + Group + "; use sudo, or run `sudo usermod -aG " + Group + " $USER` and log in again")

// Socket returns where this process looks for the service.
func Socket() string { return cmp.Or(os.Getenv(SocketVariable), DefaultSocket) }

// Client is a connection to the service, for one command.
type Client struct{ conn *net.UnixConn }

// Dial connects to the service. Its error says how to get one.
func Dial(socket string) (*Client, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket, Net: "unix"})
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, errNotMember
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("this needs root, and no service is listening at %s; use sudo, or start one with "+
			"`sudo systemctl enable --now agentbox.socket` or `sudo agentbox serve`", socket)
	case err != nil:
		return nil, err
	}
	if server, err := peer(conn); err != nil || server.UID != 0 {
		conn.Close()
		return nil, errors.Join(fmt.Errorf("the service at %s is not root's, so it gets neither your terminal nor your environment", socket), err)
	}
	return &Client{conn}, nil
}

// Run has the service run a command on three standard streams, and waits for it. Meanwhile the command gets the signals that
// arrive on the channel, which may be nil. Run closes the connection.
func (c *Client) Run(args []string, stdin, stdout, stderr *os.File, signals <-chan os.Signal) (Result, error) {
	defer c.conn.Close()
	dir, err := os.OpenFile(".", unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		// As after su, from root's home. Going on from another directory could act on the wrong project.
		return Result{}, fmt.Errorf("change to a directory that you may enter: %w", err)
	}
	defer dir.Close()
	// The kernel keeps a background job from reading its terminal, but the command is no job of that terminal's.
	if inBackground(stdin) {
		if stdin, err = os.Open(os.DevNull); err != nil {
			return Result{}, err
		}
		defer stdin.Close()
	}
	sendErr := sendRequest(c.conn, request{Args: convert[[]byte](args), Env: convert[[]byte](os.Environ())},
		[...]int{int(stdin.Fd()), int(stdout.Fd()), int(stderr.Fd()), int(dir.Fd())})

	// A refusal can be read even if sending has failed for it.
	var answer response
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		err = json.NewDecoder(c.conn).Decode(&answer)
	}()
	c.forward(signals, stdin, answered)
	switch {
	case err != nil:
		return Result{}, fmt.Errorf("the service did not say how the command ended; see `journalctl -u agentbox`: %w", cmp.Or(sendErr, err))
	case answer.Error != "":
		return Result{}, errors.New(answer.Error)
	}
	return answer.Result, nil
}

// forward passes signals on until the channel done is closed. The command stops when this process is suspended.
func (c *Client) forward(signals <-chan os.Signal, stdin *os.File, done <-chan struct{}) {
	send := func(s os.Signal) { _ = json.NewEncoder(c.conn).Encode(s) } // If the service is gone, so is the answer.
	var stopAgain <-chan time.Time
	ending := false
	for {
		select {
		case <-done:
			return
		case <-stopAgain:
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
		case s := <-signals:
			switch s {
			case syscall.SIGTSTP:
				ending = false
				send(syscall.SIGSTOP)
				_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
			case syscall.SIGCONT:
				if stopAgain = nil; inBackground(stdin) && !ending {
					// It could take what is typed for the shell. The delay is for the SIGTERM that `kill %1` sends with this.
					stopAgain = time.After(time.Second)
				} else {
					send(s)
				}
			case syscall.SIGWINCH:
				send(s)
			default:
				ending, stopAgain = true, nil
				send(s)
				send(syscall.SIGCONT)
			}
		}
	}
}

// inBackground reports whether a file is this process's terminal, and another job has it.
func inBackground(f *os.File) bool {
	group, err := unix.IoctlGetUint32(int(f.Fd()), unix.TIOCGPGRP)
	return err == nil && group != 0 && int(group) != unix.Getpgrp()
}

// Forward is Run with this process's signals. If an interrupt or the like ends the command, it ends this process too, which is
// how a shell knows to leave a loop.
func (c *Client) Forward(args []string, stdin, stdout, stderr *os.File) (status int, err error) {
	signals := make(chan os.Signal, 16)
	for _, s := range []os.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGCONT,
	} {
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	result, err := c.Run(args, stdin, stdout, stderr, signals)
	signal.Stop(signals)
	if s := result.Signal; s == syscall.SIGHUP || s == syscall.SIGINT || s == syscall.SIGTERM {
		_ = syscall.Kill(os.Getpid(), s)
		time.Sleep(time.Second) // Another thread may be the one to act on it.
	}
	return result.Status, err
}
