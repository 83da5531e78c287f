package service

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	requestTimeout = time.Minute
	// hangUpGrace is how long a command has to clean up once its client is gone.
	hangUpGrace = time.Minute
)

// forDisplay matches the only variables of the caller's that reach root's command. None of them can name a file.
var forDisplay = regexp.MustCompile(`^((TERM|COLORTERM|NO_COLOR|LANG|LC_[A-Z]+)=[\w.@+-]*|TZ=(\w[\w/,+-]*)?)$`)

// Session serves the connection on standard input: it runs program with the client's arguments, and with more variables.
func Session(program string, env ...string) error {
	c, err := net.FileConn(os.Stdin)
	if err != nil {
		return err
	}
	defer c.Close()
	conn, ok := c.(*net.UnixConn)
	if !ok {
		return errors.New("standard input is not a Unix socket")
	}
	// A signal that is ignored here, as under nohup, would be ignored by the command too.
	for _, s := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		signal.Notify(make(chan os.Signal, 1), s)
	}
	syscall.Umask(0o022)
	var answer response
	if answer.Result, err = runRequest(conn, program, env); err != nil {
		answer.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(answer) // The client may be gone.
	return nil
}

func runRequest(conn *net.UnixConn, program string, env []string) (Result, error) {
	who, err := peer(conn)
	if err != nil {
		return Result{}, err
	}
	_ = conn.SetReadDeadline(time.Now().Add(requestTimeout)) // If the connection is closed, reading fails.
	files, err := receiveFiles(conn)
	if err != nil {
		return Result{}, err
	}
	r, rest, err := readRequest(conn)
	if err != nil {
		return Result{}, err
	}
	_ = conn.SetReadDeadline(time.Time{})
	if err := files[3].Chdir(); err != nil {
		return Result{}, fmt.Errorf("enter the working directory: %w", err)
	}

	who.Env = convert[string](r.Env)
	display := slices.DeleteFunc(slices.Clone(who.Env), func(entry string) bool { return !forDisplay.MatchString(entry) })
	cmd := exec.Command(program, convert[string](r.Args)...)
	cmd.Env = slices.Concat(who.Pass(os.Environ()), display, env)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = files[0], files[1], files[2], &syscall.SysProcAttr{Setsid: true}
	err = cmd.Start()
	for _, f := range files {
		f.Close()
	}
	if err != nil {
		return Result{}, err
	}
	relaySignals(rest, cmd.Process.Pid)
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return Result{}, err
	}
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return Result{Status: 128 + int(status.Signal()), Signal: status.Signal()}, nil
	}
	return Result{Status: cmd.ProcessState.ExitCode()}, nil
}

// relaySignals signals a process's group, as a terminal would, until the process exits. It leaves the process to be
// reaped, so its pid cannot be another's meanwhile.
func relaySignals(from *json.Decoder, pid int) {
	signals, exited := make(chan syscall.Signal), make(chan struct{})
	go func() {
		defer close(exited)
		for errors.Is(unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		}
	}()
	go func() { // It ends with this process.
		for s := syscall.Signal(0); from.Decode(&s) == nil; {
			signals <- s
		}
		signals <- syscall.SIGHUP
		signals <- syscall.SIGCONT
		time.Sleep(hangUpGrace)
		signals <- syscall.SIGKILL
	}()
	for {
		select {
		case s := <-signals:
			_ = syscall.Kill(-pid, s) // The number may be no signal's.
		case <-exited:
			return
		}
	}
}
