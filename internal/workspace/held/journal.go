package held

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitconfig"
)

// Entry is what a store knows of a path that it overrides.
type Entry struct {
	// Base is what the host had there when the guest's version parted from it.
	Base State `json:"base,omitzero"`
	// Config is the content of Base, for a file of git's configuration.
	Config []byte `json:"config,omitempty"`
	// GuestOnly are the keys that have the guest's values in Config too, since they are never offered to the host.
	GuestOnly []gitconfig.Key `json:"guest_only,omitempty"`
	// Private marks a hidden name. Its file stays in the guest, and is no change to the workspace.
	Private bool `json:"private,omitempty"`
	// Applied says that the host has accepted Base. A running guard lets go of the file when it can.
	Applied bool `json:"applied,omitempty"`
	// Moved says that the guest has renamed the host's file, and that the new name was held. So is the removal, then.
	Moved bool `json:"moved,omitempty"`
	// GitView, on the entry "refs" of a git directory, says that the guest has its own view of that.
	GitView bool `json:"git_view,omitempty"`
	// Index is the digest of Base, for an index in such a view.
	Index string `json:"index,omitempty"`
	// PackedRefs is the content of Base, for packed-refs in such a view.
	PackedRefs []byte `json:"packed_refs,omitempty"`
	// From is the path of the host's file that the guest has renamed to this one.
	From []byte `json:"from,omitempty"`
}

// record is a line of the journal. One without an entry ends the override. The path is in bytes,
// since it need not be UTF-8.
type record struct {
	Path  []byte `json:"path"`
	Entry *Entry `json:"entry,omitempty"`
}

// journal is the set of overridden paths, and the file that is appended to for each change to it.
type journal struct {
	dir  beneath.Dir
	file *os.File
	// read is how much of the file has been applied, and lines how many records that was.
	read  int64
	lines int
	// entries are by directory and name. entriesBeneath counts the entries beneath each directory.
	entries        map[string]map[string]*Entry
	entriesBeneath map[string]int
	// gitViews has the git directories of which the guest has its own view.
	gitViews map[string]bool
	// Foreign is set when the journal turns out to have been changed by another process.
	Foreign bool
	// OnRecord, unless it is nil, follows each call of Record.
	OnRecord func(name string, e *Entry)
}

// Entry returns the entry for a path, or nil if it is not overridden.
func (j *journal) Entry(name string) *Entry {
	if len(j.entries) == 0 {
		return nil
	}
	return j.entries[path.Dir(name)][path.Base(name)]
}

// Len returns the number of overridden paths.
func (j *journal) Len() int { return j.entriesBeneath["."] }

// Shelters reports whether anything beneath a directory is overridden.
func (j *journal) Shelters(dir string) bool { return j.entriesBeneath[dir] > 0 }

// Beneath returns the overridden paths under a directory, each after those above it.
func (j *journal) Beneath(dir string) (names []string) {
	if !j.Shelters(dir) {
		return nil
	}
	for parent, entries := range j.entries {
		if beneath.Within(parent, dir) {
			for name := range maps.Keys(entries) {
				names = append(names, path.Join(parent, name))
			}
		}
	}
	slices.Sort(names)
	return names
}

func (j *journal) set(name string, e *Entry) {
	dir, base, step := path.Dir(name), path.Base(name), 0
	if base == gitViewMark && e != nil && e.GitView {
		j.gitViews[dir] = true
	} else if base == gitViewMark {
		delete(j.gitViews, dir)
	}
	switch had := j.entries[dir][base] != nil; {
	case e != nil:
		if j.entries[dir] == nil {
			j.entries[dir] = map[string]*Entry{}
		}
		j.entries[dir][base] = e
		if !had {
			step = 1
		}
	case had:
		delete(j.entries[dir], base)
		if len(j.entries[dir]) == 0 {
			delete(j.entries, dir)
		}
		step = -1
	}
	for ; step != 0 && name != "."; name = path.Dir(name) {
		above := path.Dir(name)
		j.entriesBeneath[above] += step
		if j.entriesBeneath[above] == 0 {
			delete(j.entriesBeneath, above)
		}
	}
}

// Refresh reads what other processes have added. It needs no lock.
func (j *journal) Refresh() error {
	if j.file != nil {
		info, err := beneath.StatFD(int(j.file.Fd()))
		if err != nil || info.Nlink > 0 && int64(info.Size) == j.read {
			return err
		}
		if info.Nlink == 0 { // It has been rewritten.
			j.file.Close()
			j.file = nil
		}
	}
	if j.file == nil {
		fd, err := j.dir.OpenFD(journalFile, unix.O_RDWR|unix.O_CREAT, 0o600)
		if err != nil {
			return err
		}
		j.file, j.read, j.lines, j.entriesBeneath = os.NewFile(uintptr(fd), journalFile), 0, 0, map[string]int{}
		clear(j.entries)
		clear(j.gitViews)
	}
	j.Foreign = true
	for lines := bufio.NewReader(io.NewSectionReader(j.file, j.read, 1<<62)); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return nil // A line without an end is being written, or was torn and will be overwritten.
		} else if err != nil {
			return err
		}
		var r record
		// After a loss of power a file can have holes. Open adopts the files that they leave out.
		err = json.Unmarshal(line, &r)
		if err == nil && filepath.IsLocal(string(r.Path)) && path.Clean(string(r.Path)) != "." {
			j.set(path.Clean(string(r.Path)), r.Entry)
		}
		j.read, j.lines = j.read+int64(len(line)), j.lines+1
	}
}

func encode(name string, e *Entry) []byte {
	line, _ := json.Marshal(record{[]byte(name), e}) // It has nothing that could fail to encode.
	return append(line, '\n')
}

// Record sets the entry for a path, or with nil ends its override. It leaves the tree alone.
func (j *journal) Record(name string, e *Entry) error {
	line := encode(name, e)
	if _, err := j.file.WriteAt(line, j.read); err != nil {
		return fmt.Errorf("record a held write: %w", err)
	}
	j.read, j.lines = j.read+int64(len(line)), j.lines+1
	j.set(name, e)
	if j.OnRecord != nil {
		j.OnRecord(name, e)
	}
	if j.lines > 2*j.Len()+1024 {
		j.compact()
	}
	return nil
}

// compact rewrites the journal without its history. If it cannot, the long one serves.
func (j *journal) compact() {
	var text bytes.Buffer
	for _, name := range j.Beneath(".") {
		text.Write(encode(name, j.Entry(name)))
	}
	size := int64(text.Len())
	_ = j.dir.Remove(tempFile)
	if err := j.dir.Make(tempFile, beneath.Spec{Mode: unix.S_IFREG | 0o600, Content: &text, Durable: true}); err != nil {
		return
	}
	fd, err := j.dir.OpenFD(tempFile, unix.O_RDWR, 0)
	if err != nil {
		return
	}
	file := os.NewFile(uintptr(fd), journalFile)
	if err := j.dir.Rename(tempFile, j.dir, journalFile, 0); err == nil {
		file, j.file, j.read, j.lines = j.file, file, size, j.Len()
	}
	file.Close()
}

// Sync writes the journal to disk.
func (j *journal) Sync() error { return j.file.Sync() }

func (j *journal) closeJournal() error {
	if j.file == nil {
		return nil
	}
	return j.file.Close()
}
