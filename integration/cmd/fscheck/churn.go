package main

import (
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Names are few, so that two programs which churn one tree often meet.
var churnNames = []string{"a", "b", "c", "d"}

const churnDepth = 3

// churn changes and reads the working directory at random. Another program is doing the same, so any step may fail.
func churn(seed uint64, steps int) {
	r := rand.New(rand.NewPCG(seed, 0))
	name := func() (name string) {
		for range 1 + max(r.IntN(churnDepth), r.IntN(churnDepth)) {
			name = path.Join(name, churnNames[r.IntN(len(churnNames))])
		}
		return name
	}
	write := func(name string, flags int) {
		if f, err := os.OpenFile(name, flags|os.O_WRONLY|unix.O_NOFOLLOW, 0o644); err == nil {
			// Sizes are few too, so that a size seldom gives a change away.
			_, _ = f.WriteString(strings.Repeat(fmt.Sprintf("%08x", r.Uint32()), 1+700*r.IntN(2)))
			f.Close()
		}
	}
	for range steps {
		at := name()
		switch r.IntN(20) {
		case 0, 1, 2:
			_ = os.MkdirAll(path.Dir(at), 0o755)
			write(at, os.O_CREATE|os.O_TRUNC)
		case 3:
			write(at, os.O_CREATE|os.O_EXCL)
		case 4:
			write(at, os.O_APPEND)
		case 5, 6:
			write(at, 0)
			_ = os.Chtimes(at, time.Time{}, time.Unix(1e9, 0)) // Nor does a date.
		case 7:
			_ = os.MkdirAll(at, 0o755)
		case 8, 9:
			_ = unix.Rename(at, name())
		case 10:
			_ = unix.Renameat2(unix.AT_FDCWD, at, unix.AT_FDCWD, name(), unix.RENAME_EXCHANGE)
		case 11:
			_ = os.Remove(at)
		case 12:
			if r.IntN(4) == 0 {
				_ = os.RemoveAll(at)
			}
		case 13:
			_ = os.Chmod(at, 0o700|os.FileMode(r.IntN(0o100)))
		case 14:
			_ = os.Symlink(fmt.Sprint("nowhere", r.IntN(10)), at)
		default:
			describe(io.Discard, at, 1)
		}
		time.Sleep(time.Duration(r.IntN(2000)) * time.Microsecond)
	}
}

// describe prints all that can be known of a path and, to some depth, of each name that churn could make beneath it.
func describe(w io.Writer, name string, depth int) {
	info, err := os.Lstat(name)
	switch {
	case err != nil:
		fmt.Fprintln(w, err)
	case info.IsDir():
		entries, err := os.ReadDir(name)
		fmt.Fprintln(w, name, info.Mode(), entries, err)
		for i := 0; i < len(churnNames) && depth > 0; i++ {
			describe(w, path.Join(name, churnNames[i]), depth-1)
		}
	case info.Mode().IsRegular():
		content, err := os.ReadFile(name)
		fmt.Fprintln(w, name, info.Mode(), info.Size(), info.ModTime().UnixNano(), crc32.ChecksumIEEE(content), err)
	default:
		target, err := os.Readlink(name)
		fmt.Fprintln(w, name, target, err)
	}
}
