// Package termnotice gets the attention of a person at a terminal on which another program draws.
//
// It prints nothing and moves no cursor. It rings the bell, sets the window's title and asks for a desktop
// notification, and it does so only between the program's own characters and escape sequences.
package termnotice

import (
	"io"
	"strings"
	"sync"
)

const (
	esc = 0x1b
	bel = 0x07

	saveTitle    = "\x1b[22;2t"
	restoreTitle = "\x1b[23;2t"
	maxText      = 200
)

// Writer passes a program's output to a terminal. It is safe for concurrent use.
type Writer struct {
	out io.Writer

	mu    sync.Mutex
	state state
	// want is the notice that is to be shown, and shown the one that is. "" is none.
	want, shown string
	alert       bool
}

// NewWriter returns a writer to the terminal out.
func NewWriter(out io.Writer) *Writer { return &Writer{out: out} }

// Show puts text in the title, or with "" brings the earlier title back. With alert, it also rings and notifies.
func (w *Writer) Show(text string, alert bool) {
	text = strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || r == ';' { // A semicolon ends the text in some terminals.
			return ' '
		}
		return r
	}, text)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.want, w.alert = text[:min(len(text), maxText)], text != "" && (w.alert || alert)
	w.flush()
}

func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	written := 0
	for written < len(p) {
		end := written
		for end < len(p) {
			w.state = w.state.next(p[end])
			end++
			if w.state == ground && w.isDue() {
				break
			}
		}
		n, err := w.out.Write(p[written:end])
		if written += n; err != nil {
			return written, err
		}
		w.flush()
	}
	return written, nil
}

func (w *Writer) isDue() bool { return w.want != w.shown || w.alert }

func (w *Writer) flush() {
	if w.state != ground || !w.isDue() {
		return
	}
	text := restoreTitle
	if w.want != "" {
		text = "\x1b]2;" + w.want + "\a"
	}
	if w.shown == "" {
		text = saveTitle + text
	}
	if w.alert {
		text += "\x1b]9;" + w.want + "\a\a"
	}
	w.shown, w.alert = w.want, false
	_, _ = io.WriteString(w.out, text) // The program's next write finds the same error.
}

// state is where a terminal's parser is.
type state uint8

const (
	ground state = iota
	lastByte
	twoBytes
	threeBytes // of a UTF-8 character are to come
	escape
	intermediate // of an escape sequence
	control      // sequence, after "ESC ["
	command      // to the operating system, after "ESC ]", which a bell also ends
	text         // of any other kind, up to the next ESC
)

func (s state) next(b byte) state {
	const cancel, substitute = 0x18, 0x1a
	switch {
	case b == esc:
		return escape
	case b == cancel || b == substitute || s == command && b == bel:
		return ground
	case s == escape && b == '[':
		return control
	case s == escape && b == ']':
		return command
	case s == escape && strings.IndexByte("PX^_k", b) >= 0:
		return text
	case s == escape && b >= ' ' && b < '0':
		return intermediate
	case (s == escape || s == intermediate) && b >= '0', s == control && b >= '@':
		return ground
	case s >= escape:
		return s
	case b >= 0xf0:
		return threeBytes
	case b >= 0xe0:
		return twoBytes
	case b >= 0xc0:
		return lastByte
	case b >= 0x80 && s != ground:
		return s - 1
	}
	return ground
}
