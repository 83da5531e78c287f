package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"unicode"

	"golang.org/x/sys/unix"
)

// keyboard reads single keys from a terminal, or single characters from anything else.
type keyboard struct {
	file *os.File
	// saved is nil unless the file is a terminal.
	saved *unix.Termios
}

func openKeyboard(file *os.File) (*keyboard, error) {
	k := &keyboard{file: file}
	saved, err := unix.IoctlGetTermios(k.fd(), unix.TCGETS)
	if err != nil {
		return k, nil
	}
	k.saved = saved
	mode := *saved
	mode.Lflag &^= unix.ICANON | unix.ECHO
	mode.Cc[unix.VMIN], mode.Cc[unix.VTIME] = 1, 0
	return k, unix.IoctlSetTermios(k.fd(), unix.TCSETS, &mode)
}

func (k *keyboard) fd() int { return int(k.file.Fd()) }

// discardTyped drops what has been typed so far, so that no key answers a question it preceded.
func discardTyped(file *os.File) {
	_ = unix.IoctlSetInt(int(file.Fd()), unix.TCFLSH, unix.TCIFLUSH) // It is not a terminal.
}

// poll waits a moment for a key, and returns it in lower case. The end of ctx counts as the end of input.
func (k *keyboard) poll(ctx context.Context) (key rune, pressed bool, err error) {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(k.fd()), Events: unix.POLLIN}}, int(pollInterval.Milliseconds()))
	switch {
	case ctx.Err() != nil:
		return 0, false, io.EOF
	case err != nil && !errors.Is(err, unix.EINTR):
		return 0, false, err
	case n <= 0:
		return 0, false, nil
	}
	var read [1]byte
	_, err = k.file.Read(read[:])
	return unicode.ToLower(rune(read[0])), true, err
}

func (k *keyboard) close() {
	if k.saved != nil {
		_ = unix.IoctlSetTermios(k.fd(), unix.TCSETS, k.saved) // It fails only if the terminal is gone.
	}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
	return err == nil
}
