package agents

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// The limits are for each of an agent's paths.
const (
	maxPersonalBytes = 64 << 20
	maxPersonalFiles = 10_000
)

var (
	// credentialNames match a file's name in lower case. Hidden files, such as .env, are left out before that.
	credentialNames = strings.Fields("auth.json *credentials* oauth_creds.json* *token.json *tokens.json *.env *.pem *.key *.p12 *.pfx id_rsa id_ecdsa id_ed25519")
	credentialText  = regexp.MustCompile(`sk-(ant|proj|svcacct)-[\w-]{40}|AIza[\w-]{35}|gh[pousr]_\w{36}|github_pat_\w{40}|glpat-[\w-]{20}|PRIVATE KEY-----(\s|\\n)+[\w+/]{40}`)
	// installed directories are large, and are built for the host.
	installed = []string{"node_modules", "__pycache__", "venv"}
)

// copyRecord is in the sandbox's home. It has a stamp for each of the user's files, as it was when last seen.
type copyRecord struct {
	Version int               `json:"v"`
	Stamps  map[string]string `json:"stamps"`
}

const (
	copyRecordFile    = ".local/state/agentbox/copied.json"
	copyRecordVersion = 1
)

func stampOf(info beneath.Info) string {
	if info.IsLink() {
		info.Size = 0 // The copy has another target.
	}
	return fmt.Sprintf("%o %d %d.%d", info.Mode&(unix.S_IFMT|0o100), info.Size, info.Mtime.Sec, info.Mtime.Nsec)
}

// CopyPersonal copies paths from the user's home, reading them inside asUser. It copies only what has changed
// since the last time, so edits in the sandbox last until then. It follows no link, and leaves credentials out.
func (h Home) CopyPersonal(userHome string, paths []string, asUser func(func() error) error) error {
	if len(paths) == 0 {
		return nil
	}
	var before copyRecord
	data, _ := h.Dir.ReadFile(copyRecordFile, 16<<20) // Without it, all is copied again.
	if json.Unmarshal(data, &before) != nil || before.Version != copyRecordVersion {
		before.Stamps = nil
	}
	s := &scan{home: userHome, paths: paths, before: before.Stamps, stamps: map[string]string{}, changed: map[string]beneath.Spec{}, notef: h.notef}
	if err := asUser(s.run); err != nil {
		return fmt.Errorf("read your instructions and skills: %w", err)
	}
	for name, stamp := range before.Stamps {
		if !s.covers(name) {
			s.stamps[name] = stamp // It is another agent's.
		} else if info, err := h.Dir.Stat(name); s.stamps[name] == "" && err == nil && stampOf(info) == stamp {
			_ = h.Dir.Remove(name) // The user has removed the original. A directory may not be empty.
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.changed)) {
		if written, err := h.put(name, s.changed[name]); err != nil {
			return fmt.Errorf("copy ~/%s to the sandbox: %w", name, err)
		} else if !written {
			delete(s.stamps, name)
		}
	}
	if maps.Equal(s.stamps, before.Stamps) {
		return nil
	}
	data, err := json.Marshal(copyRecord{copyRecordVersion, s.stamps})
	if err != nil {
		return err
	}
	return h.write(copyRecordFile, data)
}

// scan finds the user's files that are new or changed.
type scan struct {
	home           string
	paths          []string
	before, stamps map[string]string
	changed        map[string]beneath.Spec
	notef          func(string, ...any)
}

func (s *scan) covers(name string) bool {
	return fs.ValidPath(name) && slices.ContainsFunc(s.paths, func(top string) bool { return beneath.Within(name, top) })
}

func (s *scan) run() error {
	home, err := beneath.OpenDir(s.home)
	if beneath.Absent(err) || errors.Is(err, fs.ErrPermission) {
		return nil
	} else if err != nil {
		return err
	}
	defer home.Close()
	for _, top := range s.paths {
		files, err := list(home, top)
		if errors.Is(err, unix.ELOOP) {
			err = errors.New("the way to it has a link")
		}
		if err != nil && !beneath.Absent(err) && s.isNew(top, err.Error()) {
			s.notef("~/%s is not copied in: %v", top, err)
		}
		for _, name := range slices.Sorted(maps.Keys(files)) {
			if !s.isNew(name, stampOf(files[name])) {
				continue
			}
			if spec, err := s.read(home, name, files[name]); err != nil {
				s.notef("~/%s is not copied in: %v", name, err)
				if errors.Is(err, fs.ErrPermission) {
					delete(s.stamps, name) // Mending that does not change the stamp.
				}
			} else {
				s.changed[name] = spec
			}
		}
	}
	return nil
}

// isNew records a stamp. What is left out has one too, so that the user is told only once.
func (s *scan) isNew(name, stamp string) bool {
	s.stamps[name] = stamp
	return s.before[name] != stamp
}

// list returns all but the directories at or beneath top.
func list(home beneath.Dir, top string) (map[string]beneath.Info, error) {
	info, err := home.Stat(top)
	if err != nil {
		return nil, err
	} else if !info.IsDir() {
		return map[string]beneath.Info{top: info}, nil
	}
	files, size, count := map[string]beneath.Info{}, uint64(0), 0
	err = beneath.Walk(home, top, false, func(name string, _ uint32) error {
		if base := path.Base(name); base[0] == '.' || slices.Contains(installed, base) {
			return fs.SkipDir
		}
		info, err := home.Stat(name)
		if err == nil && !info.IsDir() {
			files[name], size = info, size+info.Size
		}
		if count++; size > maxPersonalBytes || count > maxPersonalFiles {
			return fmt.Errorf("it has more than %d MiB or %d files", maxPersonalBytes>>20, maxPersonalFiles)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return files, nil
}

func (s *scan) read(home beneath.Dir, name string, info beneath.Info) (spec beneath.Spec, err error) {
	spec = beneath.Spec{Mode: uint32(info.Mode), Modified: &unix.Timespec{Sec: info.Mtime.Sec, Nsec: int64(info.Mtime.Nsec)}}
	if info.IsLink() {
		spec.Target, err = s.relink(home, name)
		return spec, err
	}
	data, err := home.ReadFile(name, maxPersonalBytes)
	spec.Content = bytes.NewReader(data)
	base := strings.ToLower(path.Base(name))
	if err == nil && (path.Ext(base) != ".md" && matchesAny(credentialNames, base) || credentialText.Match(data)) {
		err = errors.New("it seems to be a login file, or to have a key in it")
	}
	return spec, err
}

// relink returns the target for the copy of a link, which must lead to something else that is copied.
func (s *scan) relink(home beneath.Dir, name string) (string, error) {
	target, err := home.Readlink(name)
	if err != nil {
		return "", err
	}
	if !path.IsAbs(target) {
		target = path.Join(s.home, path.Dir(name), target)
	}
	inHome, err := filepath.Rel(s.home, target)
	if err != nil || !s.covers(inHome) {
		return "", fmt.Errorf("it is a link to %s; put the file itself there", target)
	}
	return filepath.Rel(path.Dir(name), inHome)
}
