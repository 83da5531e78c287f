// Package held keeps the writes that a guest has made to a workspace and the host has not accepted.
// docs/workspaces.md describes the format.
//
// A store overrides some of the workspace's paths. For those, the guest sees what the store's tree
// has, or nothing if it has nothing. For all others it sees the host's file.
package held

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// Version is that of the stores which this release writes. It reads the earlier ones too. Version 2 added views of
// repositories, which a reader of version 1 would take for single files.
const Version = 2

const (
	descriptionFile = "workspace.json"
	journalFile     = "journal"
	treeDir         = "tree"
	tempFile        = "incoming"
	lockFile        = "lock"
)

// IsJournal reports whether a name in a store's directory is that of the file which each change to the store writes to.
func IsJournal(name string) bool { return name == journalFile }

// OpenLock opens the file by which all users of a sandbox's stores take turns.
func OpenLock(sandbox string) (*os.File, error) {
	return os.OpenFile(filepath.Join(sandbox, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
}

// Store is an open store. As a [beneath.View] it shows what the guest sees, hidden files included.
// It is not safe for concurrent use, but several processes may have it open: each changes it only
// between Lock and Unlock.
type Store struct {
	// Host is the workspace, and Tree has the held files at their paths in it.
	Host, Tree beneath.Dir
	dir        beneath.Dir
	lock       *os.File
	journal
}

// Open opens the store in dir. It takes over its arguments.
func Open(dir, host beneath.Dir, lock *os.File) (_ *Store, err error) {
	s := &Store{Host: host, dir: dir, lock: lock, journal: journal{dir: dir, entries: map[string]map[string]*Entry{}, gitViews: map[string]bool{}}}
	s.Tree, err = dir.Sub(treeDir)
	if err != nil {
		return nil, errors.Join(err, dir.Close(), host.Close(), lock.Close())
	}
	err = s.Lock()
	if err == nil {
		err = s.recoverUnrecorded()
		s.Unlock()
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("read the held writes: %w", err)
	}
	return s, nil
}

// recoverUnrecorded keeps files whose line in the journal a crash has lost. What they replace is not
// known, so they can be applied only where the host has nothing.
func (s *Store) recoverUnrecorded() error {
	return beneath.Walk(s.Tree, ".", true, func(name string, kind uint32) error {
		if kind == unix.S_IFDIR || s.Entry(name) != nil {
			return nil
		}
		return s.Record(name, &Entry{})
	})
}

// Lock waits for the store's other users, and reads what they have done.
func (s *Store) Lock() error {
	for {
		err := unix.Flock(int(s.lock.Fd()), unix.LOCK_EX)
		if err == nil {
			err = s.Refresh()
			if err != nil {
				s.Unlock()
			}
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// Unlock ends a turn.
func (s *Store) Unlock() { _ = unix.Flock(int(s.lock.Fd()), unix.LOCK_UN) } // It cannot fail.

// Close closes the store.
func (s *Store) Close() error {
	return errors.Join(s.closeJournal(), s.Tree.Close(), s.dir.Close(), s.Host.Close(), s.lock.Close())
}

// Layer returns the directory in which the guest finds a path.
func (s *Store) Layer(name string) beneath.Dir {
	if s.Entry(name) != nil || s.isOwnGitState(name) {
		return s.Tree
	}
	return s.Host
}

// Stat implements [beneath.View].
func (s *Store) Stat(name string) (beneath.Info, error) {
	info, err := s.Layer(name).Stat(name)
	if beneath.Absent(err) && s.Entry(name) == nil && s.Shelters(name) {
		return s.Tree.Stat(name) // The host has removed the directory, but not what is held in it.
	}
	return info, err
}

// Open implements [beneath.View].
func (s *Store) Open(name string) (*os.File, error) { return s.Layer(name).Open(name) }

// ReadFile implements [beneath.View].
func (s *Store) ReadFile(name string, limit int64) ([]byte, error) {
	return s.Layer(name).ReadFile(name, limit)
}

// Readlink implements [beneath.View].
func (s *Store) Readlink(name string) (string, error) { return s.Layer(name).Readlink(name) }

// ReadDir implements [beneath.View].
func (s *Store) ReadDir(name string) ([]beneath.Entry, error) {
	all, err := s.Host.ReadDir(name)
	if len(s.gitViews) > 0 {
		all = slices.DeleteFunc(all, func(e beneath.Entry) bool { return s.isOwnGitState(path.Join(name, e.Name)) })
	}
	if !s.Shelters(name) && s.Entry(name) == nil || err != nil && !beneath.Absent(err) {
		return all, err
	}
	onHost := map[string]bool{}
	all = slices.DeleteFunc(all, func(e beneath.Entry) bool {
		onHost[e.Name] = true
		return s.entries[name][e.Name] != nil
	})
	own, ownErr := s.Tree.ReadDir(name)
	if ownErr != nil && (err != nil || !beneath.Absent(ownErr)) {
		return nil, ownErr
	}
	prefix := strings.TrimPrefix(name+"/", "./")
	for _, e := range own {
		if s.entries[name][e.Name] != nil || !onHost[e.Name] && s.Shelters(prefix+e.Name) {
			all = append(all, e)
		}
	}
	return all, nil
}
