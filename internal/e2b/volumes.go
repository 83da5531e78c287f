package e2b

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/agentbox/agentbox/internal/fleet"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
)

const (
	volumePrefix     = "/volumecontent/"
	maxVolumeEntries = 100_000
	// volumeDomain keeps an SDK that lacks that variable from sending a volume's token and files to E2B.
	volumeDomain = "set-e2b-volume-api-url.invalid"
)

// volumeKey has the volume that a call has been let in for.
type volumeKey struct{}

type volumeInfo struct {
	VolumeID string `json:"volumeID"`
	Name     string `json:"name"`
	Token    string `json:"token,omitempty"`
	Domain   string `json:"domain,omitempty"`
}

func (s *server) writeVolume(w http.ResponseWriter, status int, v fleet.Volume, err error) error {
	if err != nil {
		return err
	}
	return writeJSON(w, status, volumeInfo{v.ID, v.Name, s.key.token(forVolume, v.ID), volumeDomain})
}

func (s *server) createVolume(w http.ResponseWriter, r *http.Request) error {
	var body named
	if err := readJSON(w, r, &body); err != nil {
		return err
	}
	v, err := s.fleet.CreateVolume(body.Name)
	return s.writeVolume(w, http.StatusCreated, v, err)
}

func (s *server) volumeInfo(w http.ResponseWriter, r *http.Request) error {
	v, err := s.fleet.Volume(r.PathValue("id"))
	return s.writeVolume(w, http.StatusOK, v, err)
}

func (s *server) listVolumes(w http.ResponseWriter, _ *http.Request) error {
	all, err := s.fleet.Volumes()
	if err != nil {
		return err
	}
	list := []volumeInfo{}
	for _, v := range all {
		list = append(list, volumeInfo{VolumeID: v.ID, Name: v.Name})
	}
	return writeJSON(w, http.StatusOK, list)
}

func (s *server) deleteVolume(w http.ResponseWriter, r *http.Request) error {
	return noContent(w, s.fleet.DeleteVolume(r.PathValue("id")))
}

func (s *server) volumeRoutes() http.Handler {
	mux := http.NewServeMux()
	for pattern, serve := range volumeCalls {
		method, kind, _ := strings.Cut(pattern, " ")
		mux.Handle(method+" "+volumePrefix+"{id}/"+kind, handler(func(w http.ResponseWriter, r *http.Request) error {
			root, err := s.fleet.OpenVolume(r.Context().Value(volumeKey{}).(string))
			if err != nil {
				return err
			}
			defer root.Close()
			return serveVolume(w, r, root, serve)
		}))
	}
	mux.Handle("/", unknownCall)
	return mux
}

var volumeCalls = map[string]func(volumeCall) error{
	"GET path": volumeCall.stat, "PATCH path": volumeCall.change, "DELETE path": volumeCall.remove,
	"GET dir": volumeCall.list, "POST dir": volumeCall.makeDir,
	"GET file": volumeCall.read, "PUT file": volumeCall.write,
}

// volumeCall works on a volume with no sandbox. root keeps it from following a guest's links out of there.
type volumeCall struct {
	w     http.ResponseWriter
	r     *http.Request
	query url.Values
	root  *os.Root
	name  string
}

func serveVolume(w http.ResponseWriter, r *http.Request, root *os.Root, serve func(volumeCall) error) error {
	query := r.URL.Query()
	err := serve(volumeCall{w, r, query, root, cmp.Or(path.Clean("/" + query.Get("path"))[1:], ".")})
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		errno, ok := failure.Err.(syscall.Errno) //nolint:errorlint // It is the system call's own, or else Root's refusal.
		if !ok {
			errno = syscall.EINVAL
		}
		return &inside.Error{Errno: errno, Text: query.Get("path") + ": " + failure.Err.Error()}
	}
	return err
}

type volumeEntry struct {
	Name   string    `json:"name"`
	Path   string    `json:"path"`
	Type   string    `json:"type"`
	Size   int64     `json:"size"`
	Mode   uint32    `json:"mode"`
	UID    uint32    `json:"uid"`
	GID    uint32    `json:"gid"`
	Atime  time.Time `json:"atime"`
	Mtime  time.Time `json:"mtime"`
	Ctime  time.Time `json:"ctime"`
	Target string    `json:"target,omitempty"`
}

func (c volumeCall) entry(name string) (volumeEntry, error) {
	info, err := c.root.Lstat(name)
	if err != nil {
		return volumeEntry{}, err
	}
	st := info.Sys().(*syscall.Stat_t)
	// A guest can set a time that JSON cannot have.
	at := func(t syscall.Timespec) time.Time { return time.Unix(min(max(t.Sec, 0), 1<<37), t.Nsec).UTC() }
	full := path.Join("/", name)
	e := volumeEntry{
		Name: path.Base(full), Path: full, Size: st.Size, Mode: st.Mode & 0o7777, UID: st.Uid, GID: st.Gid, Atime: at(st.Atim), Mtime: at(st.Mtim), Ctime: at(st.Ctim),
		Type: cmp.Or(map[fs.FileMode]string{0: "file", fs.ModeDir: "directory", fs.ModeSymlink: "symlink"}[info.Mode().Type()], "unknown"),
	}
	if e.Type == "symlink" {
		e.Target, err = c.root.Readlink(name)
	}
	return e, err
}

func (c volumeCall) answer(status int) error {
	e, err := c.entry(c.name)
	if err != nil {
		return err
	}
	return writeJSON(c.w, status, e)
}

func (c volumeCall) stat() error { return c.answer(http.StatusOK) }

// open never waits for the other end of a pipe.
func (c volumeCall) open(name string, flags int) (*os.File, error) {
	return c.root.OpenFile(name, flags|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o644)
}

// attributes are those that a call gives.
type attributes struct {
	UID  *uint32 `json:"uid"`
	GID  *uint32 `json:"gid"`
	Mode *uint32 `json:"mode"`
}

func (c volumeCall) attributes() (a attributes, err error) {
	for name, field := range map[string]**uint32{"uid": &a.UID, "gid": &a.GID, "mode": &a.Mode} {
		if c.query.Has(name) {
			n, err := strconv.ParseUint(c.query.Get(name), 10, 31)
			if err != nil {
				return a, invalidf("%s is a number", name)
			}
			*field = new(uint32(n))
		}
	}
	return a, a.check()
}

func (a attributes) check() error {
	if a.Mode != nil && *a.Mode > 0o777 {
		return invalidf("a mode is at most 0o777")
	}
	return nil
}

// set goes by a descriptor, since a guest can put a link in the file's place at any moment.
func (c volumeCall) set(name string, a attributes) error {
	f, err := c.open(name, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	id := func(given *uint32) int {
		if given == nil {
			return -1
		}
		return int(*given)
	}
	if a.UID != nil || a.GID != nil {
		err = f.Chown(id(a.UID), id(a.GID))
	}
	if err == nil && a.Mode != nil {
		err = f.Chmod(fs.FileMode(*a.Mode))
	}
	return err
}

func (c volumeCall) change() error {
	var a attributes
	if err := cmp.Or(readJSON(c.w, c.r, &a), a.check()); err != nil {
		return err
	}
	if err := c.set(c.name, a); err != nil {
		return err
	}
	return c.stat()
}

func (c volumeCall) remove() error {
	if c.name == "." {
		return invalidf("name a file or directory in the volume, or destroy the volume")
	}
	if _, err := c.root.Lstat(c.name); err != nil {
		return err
	}
	return noContent(c.w, c.root.RemoveAll(c.name))
}

func (c volumeCall) list() error {
	depth, err := strconv.Atoi(cmp.Or(c.query.Get("depth"), "1"))
	if err != nil || depth < 1 || depth > 64 {
		return invalidf("the depth is from 1 to 64")
	}
	entries := []volumeEntry{}
	var list func(dir string, depth int) error
	list = func(dir string, depth int) error {
		f, err := c.open(dir, os.O_RDONLY|syscall.O_DIRECTORY)
		if err != nil {
			return err
		}
		names, err := f.Readdirnames(maxVolumeEntries + 1)
		f.Close()
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		slices.Sort(names)
		for _, name := range names {
			if len(entries) == maxVolumeEntries {
				return invalidf("that has more than %d entries; list less of it at a time", maxVolumeEntries)
			}
			e, err := c.entry(path.Join(dir, name))
			if err == nil {
				if entries = append(entries, e); e.Type == "directory" && depth > 1 {
					err = list(path.Join(dir, name), depth-1)
				}
			}
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	}
	if err := list(c.name, depth); err != nil {
		return err
	}
	return writeJSON(c.w, http.StatusOK, entries)
}

func (c volumeCall) makeDir() error {
	a, err := c.attributes()
	if err != nil {
		return err
	}
	mkdir := c.root.Mkdir
	if c.query.Get("force") == "true" {
		mkdir = c.root.MkdirAll
	}
	if err := mkdir(c.name, 0o755); err != nil {
		return err
	}
	if err := c.set(c.name, a); err != nil {
		return err
	}
	return c.answer(http.StatusCreated)
}

func (c volumeCall) read() error {
	f, err := c.open(c.name, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return invalidf("%.200q is not a regular file", c.query.Get("path"))
	}
	return sendFile(c.w, c.name, f)
}

// write puts the file in place only once all of it has arrived.
func (c volumeCall) write() error {
	a, err := c.attributes()
	if err != nil {
		return err
	}
	body, err := uploadBody(c.w, c.r)
	if err != nil {
		return err
	}
	if info, err := c.root.Lstat(c.name); err == nil && (info.IsDir() || c.query.Get("force") != "true") {
		return statusError{http.StatusConflict, "the path exists; to replace a file, set force"}
	}
	if err := c.root.MkdirAll(path.Dir(c.name), 0o755); err != nil {
		return err
	}
	temporary := path.Join(path.Dir(c.name), ".upload-"+rand.Text())
	f, err := c.open(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, body)
	if err = cmp.Or(err, f.Close(), c.set(temporary, a)); err == nil {
		err = c.root.Rename(temporary, c.name)
	}
	if err != nil {
		_ = c.root.Remove(temporary) // The first error is the one to report.
		return err
	}
	return c.answer(http.StatusCreated)
}
