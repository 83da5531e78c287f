// Package patch shows a change to a file as a unified diff. Whatever a terminal could act on is escaped, so that is for
// people rather than for patch(1).
package patch

import (
	"bytes"
	"fmt"
	"unicode/utf8"

	"github.com/aymanbagabas/go-udiff"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/escape"
)

// MaxSize bounds the files that are shown line by line.
const MaxSize = 4 << 20

// Change is a file's name and its modes. A mode of zero means that there is no file.
type Change struct {
	Name             string
	OldMode, NewMode uint32
}

// Header returns the lines that name the file, and say what becomes of its type and mode.
func (c Change) Header() string {
	text := fmt.Sprintf("diff a/%[1]s b/%[1]s\n", escape.Text(c.Name))
	switch {
	case c.OldMode == 0:
		text += "new " + Describe(c.NewMode) + "\n"
	case c.NewMode == 0:
		text += "removed " + Describe(c.OldMode) + "\n"
	case c.OldMode != c.NewMode:
		text += "old " + Describe(c.OldMode) + "\nnew " + Describe(c.NewMode) + "\n"
	}
	return text
}

// Lines returns the lines that differ, even if the content is binary.
func (c Change) Lines(before, after []byte) string {
	from, to := "a/"+escape.Text(c.Name), "b/"+escape.Text(c.Name)
	if c.OldMode == 0 {
		from = "/dev/null"
	} else if c.NewMode == 0 {
		to = "/dev/null"
	}
	return udiff.Unified(from, to, escape.Lines(string(before)), escape.Lines(string(after)))
}

// LinesOrSizes is like Lines, but gives only the sizes of binary content.
func (c Change) LinesOrSizes(before, after []byte) string {
	if !isText(before) || !isText(after) {
		return fmt.Sprintf("binary, from %d to %d bytes\n", len(before), len(after))
	}
	return c.Lines(before, after)
}

func isText(b []byte) bool { return utf8.Valid(b) && !bytes.Contains(b, []byte{0}) }

// Describe words a file's type and mode.
func Describe(mode uint32) string {
	switch mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return "directory"
	case unix.S_IFLNK:
		return "symbolic link"
	}
	return fmt.Sprintf("file mode %o", mode)
}
