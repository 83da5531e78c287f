package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"sync"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/run/keeper"
	"github.com/agentbox/agentbox/internal/util/escape"
)

// resetModes turns off what a full-screen program turns on: colours, a hidden cursor, reports of the mouse and of focus,
// bracketed paste, extended keys and the alternate screen.
const resetModes = "\x1b[0m\x1b[?25h\x1b[?1000;1002;1003;1004;1006;2004l\x1b[<u\x1b[>4m\x1b[?1047l\r\n"

// console joins this process's standard streams to a command in a sandbox.
type console struct {
	c *cli.Context
	// in is empty for a background job, which reading its terminal would stop.
	in io.Reader
	// terminal is nil unless input and output are both one.
	terminal *os.File
	// out leads to standard output.
	out io.Writer
	// stopAsking undoes startAsking. It may be called more than once.
	stopAsking func()
}

// startAsking has what no rule allows wait for the user, if there is one at a terminal. It precedes the command's start.
func (con *console) startAsking(s *manager.Sandbox) {
	if con.terminal == nil {
		return
	}
	out, detach, err := attachForAsking(con.c, s.Box(), con.out)
	if err != nil {
		warn(con.c, "hosts that are not allowed will be denied without asking: %v", err)
	}
	con.out, con.stopAsking = out, sync.OnceFunc(detach)
}

func newConsole(c *cli.Context) *console {
	con := &console{c: c, in: c.App.Reader, out: c.App.Writer, stopAsking: func() {}}
	if file, ok := con.in.(*os.File); ok && isTerminal(file) {
		if group, err := unix.IoctlGetUint32(int(file.Fd()), unix.TIOCGPGRP); err == nil && group != 0 && int(group) != unix.Getpgrp() {
			con.in = bytes.NewReader(nil)
		} else if isTerminal(c.App.Writer) {
			con.terminal = file
		}
	}
	return con
}

func (con *console) size() manager.Size {
	if con.terminal != nil {
		if columns, rows, err := term.GetSize(int(con.terminal.Fd())); err == nil && rows > 0 && columns > 0 {
			return manager.Size{Rows: uint16(rows), Columns: uint16(columns)}
		}
	}
	return manager.Size{Rows: 24, Columns: 80}
}

// equip gives a command a terminal if the caller has one and has redirected nothing. One that is interactive gets it
// whatever becomes of standard error, and also when it is detached, for whoever attaches.
func (con *console) equip(command *manager.Command, who caller.Caller, interactive, detached bool) {
	if con.terminal != nil && (interactive || isTerminal(con.c.App.ErrWriter)) || interactive && detached {
		command.Terminal = new(con.size())
		name := who.Getenv("TERM")
		// An image knows only the common ones, and nearly every terminal is like this one.
		if !slices.Contains([]string{"dumb", "linux", "vt100", "xterm", "screen", "screen-256color", "tmux-256color"}, name) {
			name = "xterm-256color"
		}
		command.Env = append(command.Env, "TERM="+name)
		if colours := who.Getenv("COLORTERM"); colours != "" {
			command.Env = append(command.Env, "COLORTERM="+colours)
		}
	}
}

// unlessIgnored leaves out the signals that this process was told to ignore, as by nohup.
func unlessIgnored(signals ...os.Signal) []os.Signal {
	return slices.DeleteFunc(signals, signal.Ignored)
}

// follow stays with a command until it ends or the user detaches, lets go of the sandbox, and sums up. A signal that has
// ended ctx is passed on.
func (con *console) follow(ctx context.Context, hold *run.Hold, client *keeper.Client) error {
	c, name := con.c, hold.Spec.Name
	status, err := con.relay(ctx, client)
	client.Close()
	con.stopAsking()
	fmt.Fprint(c.App.ErrWriter, escape.Lines(hold.TakeNotices()))
	inUse, releaseErr := hold.Release(ctx)
	switch {
	case errors.Is(err, errLeft):
		fmt.Fprintf(c.App.ErrWriter, "agentbox: detached; return with `agentbox attach %s`, or end it with `agentbox stop %[1]s`\n", name)
		return releaseErr
	case errors.Is(err, keeper.ErrDetached):
		return errors.Join(fmt.Errorf("lost the connection to the command; `agentbox attach %s` finds it if it is still running", name), releaseErr)
	}
	printClosing(c, hold.Sandbox, client.Info, inUse)
	if err = errors.Join(err, releaseErr); err != nil {
		return &exitError{cmp.Or(status, statusFailure), err}
	}
	return exitWith(status)
}

func exitWith(status int) error {
	if status == 0 {
		return nil
	}
	return &exitError{status: status}
}

// errLeft says that the user has typed the keys to detach.
var errLeft = errors.New("detached")

func (con *console) relay(ctx context.Context, client *keeper.Client) (status int, err error) {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unlessIgnored(unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGHUP, unix.SIGWINCH)...)
	defer signal.Stop(signals)
	if ctx.Err() != nil {
		client.Signal(unix.SIGTERM)
	}
	in, out, isRaw := con.in, con.out, con.terminal != nil && client.Info.Terminal
	if isRaw {
		fd := int(con.terminal.Fd())
		saved, failure := term.MakeRaw(fd)
		if failure != nil {
			return 0, errors.Join(keeper.ErrDetached, failure)
		}
		defer func() {
			if err != nil || status > 128 { // The command has had no chance to.
				_, _ = io.WriteString(con.c.App.Writer, resetModes)
			}
			_ = term.Restore(fd, saved) // These fail only if the terminal is gone.
		}()
		in = &detachReader{Reader: in}
		size := con.size()
		if client.Rejoined {
			// A program redraws only for a size that differs.
			client.Resize(manager.Size{Rows: size.Rows, Columns: size.Columns + 1})
		}
		client.Resize(size)
	}

	type outcome struct {
		status int
		err    error
	}
	ended, fed := make(chan outcome, 1), make(chan error, 1)
	go func() {
		status, err := client.Wait(out, con.c.App.ErrWriter)
		ended <- outcome{status, err}
	}()
	go func() { fed <- client.Feed(in) }()
	for {
		select {
		case o := <-ended:
			return o.status, o.err
		case err := <-fed:
			if errors.Is(err, errLeft) {
				return 0, err
			} else if isRaw && !isTerminal(con.terminal) { // Not every closed terminal sends SIGHUP.
				return 0, keeper.ErrDetached
			}
		case s := <-signals:
			switch {
			case s == unix.SIGHUP:
				return 0, keeper.ErrDetached
			case s == unix.SIGINT && client.Rejoined && !isRaw: // Whoever only watches means to stop watching.
				return 0, errLeft
			case s != unix.SIGWINCH:
				client.Signal(s.(unix.Signal))
			case isRaw:
				client.Resize(con.size())
			}
		}
	}
}

// The keys that detach, as in Docker: Ctrl-P, then Ctrl-Q. A program can have the terminal send them in two longer forms.
var (
	firstKeys  = []string{"\x10", "\x1b[112;5u", "\x1b[27;5;112~"}
	secondKeys = []string{"\x11", "\x1b[113;5u", "\x1b[27;5;113~"}
)

// detachReader reads a terminal, and fails with errLeft at the keys that detach. It keeps the first of them back until the
// next key has come.
type detachReader struct {
	io.Reader
	// first is the key that is kept back, and ready what is to be returned next.
	first, ready []byte
	err          error
}

func (r *detachReader) Read(b []byte) (int, error) {
	for len(r.ready) == 0 && r.err == nil {
		var n int
		n, r.err = r.Reader.Read(b)
		r.scan(b[:n])
	}
	if len(r.ready) == 0 {
		return 0, r.err
	}
	n := copy(b, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}

func (r *detachReader) scan(typed []byte) {
	keyAt := func(keys []string) int {
		for _, key := range keys {
			if len(typed) >= len(key) && string(typed[:len(key)]) == key {
				return len(key)
			}
		}
		return 0
	}
	for len(typed) > 0 {
		if r.first != nil && keyAt(secondKeys) > 0 {
			r.err = errLeft
			return
		}
		r.ready, r.first = append(r.ready, r.first...), nil
		if n := keyAt(firstKeys); n > 0 {
			r.first, typed = bytes.Clone(typed[:n]), typed[n:]
		} else {
			r.ready, typed = append(r.ready, typed[0]), typed[1:]
		}
	}
}
