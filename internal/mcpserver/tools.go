package mcpserver

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/agentbox/agentbox/internal/sandbox/inside"
)

// All that a tool returns goes into a model's context.
const (
	maxOutput  = 64 << 10
	maxRead    = 256 << 10
	maxEntries = 2000

	defaultTimeout = 600
	maxTimeout     = 24 * 60 * 60
)

type commandRequest struct {
	Command string `json:"command" jsonschema:"a script for bash, or for sh if the image has no bash"`
	Cwd     string `json:"cwd,omitempty" jsonschema:"the directory to run it in; the default is the project's"`
	Timeout int    `json:"timeout_seconds,omitempty" jsonschema:"kill it after this long; the default is 600"`
}

type commandResult struct {
	Stdout   string `json:"stdout"`
	Stderr   string `json:"stderr"`
	ExitCode uint32 `json:"exit_code"`
	TimedOut bool   `json:"timed_out,omitempty"`
}

func (s *Session) runCommand(ctx context.Context, r commandRequest) (result commandResult, err error) {
	if strings.TrimSpace(r.Command) == "" || r.Timeout < 0 || r.Timeout > maxTimeout {
		return result, fmt.Errorf("give a command, and a timeout_seconds of at most %d", maxTimeout)
	}
	c := inside.Shell(r.Command)
	c.Dir, c.Env, c.Timeout = r.Cwd, s.env, time.Duration(cmp.Or(r.Timeout, defaultTimeout))*time.Second
	// The guest keeps the time-out, and this is for one that does not.
	ctx, cancel := context.WithTimeout(ctx, c.Timeout+time.Minute)
	defer cancel()
	box, err := s.inside(ctx)
	if err != nil {
		return result, err
	}
	var stdout, stderr ends
	exit, err := box.Run(ctx, c, &stdout, &stderr)
	if err != nil {
		return result, err
	}
	return commandResult{stdout.String(), stderr.String(), exit.Status, exit.TimedOut}, nil
}

// ends keeps the beginning and the end of what is written to it.
type ends struct {
	head, tail []byte
	total      int64
}

func (e *ends) Write(b []byte) (int, error) {
	n := min(len(b), maxOutput/2-len(e.head))
	e.head, e.tail, e.total = append(e.head, b[:n]...), append(e.tail, b[n:]...), e.total+int64(len(b))
	if len(e.tail) > maxOutput {
		e.tail = e.tail[:copy(e.tail, e.tail[len(e.tail)-maxOutput/2:])]
	}
	return len(b), nil
}

func (e *ends) String() string {
	if e.total <= maxOutput {
		return string(e.head) + string(e.tail)
	}
	return fmt.Sprintf("%s\n[%d bytes are left out; send the output to a file to have all of it]\n%s", e.head, e.total-maxOutput, e.tail[len(e.tail)-maxOutput/2:])
}

type readRequest struct {
	Path   string `json:"path" jsonschema:"absolute, or relative to the project"`
	Offset int64  `json:"offset,omitempty" jsonschema:"how many bytes to skip"`
}

type readResult struct {
	Content    string `json:"content"`
	Base64     bool   `json:"base64,omitempty" jsonschema:"the content is not UTF-8, and so is in base64"`
	NextOffset int64  `json:"next_offset,omitempty" jsonschema:"the offset of the rest, if there is more"`
}

func (s *Session) readFile(ctx context.Context, r readRequest) (result readResult, err error) {
	box, err := s.inside(ctx)
	if err != nil {
		return result, err
	}
	f, err := box.OpenAt(ctx, r.Path, r.Offset)
	if err != nil {
		return result, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxRead+1))
	if len(data) > maxRead {
		end := maxRead
		for end > maxRead-utf8.UTFMax && !utf8.RuneStart(data[end]) {
			end--
		}
		data, result.NextOffset = data[:end], r.Offset+int64(end)
	}
	if result.Content, result.Base64 = string(data), !utf8.Valid(data); result.Base64 {
		result.Content = base64.StdEncoding.EncodeToString(data)
	}
	return result, err
}

type writeRequest struct {
	Path    string `json:"path" jsonschema:"absolute, or relative to the project"`
	Content string `json:"content"`
	Base64  bool   `json:"base64,omitempty" jsonschema:"the content is in base64"`
}

type entry struct {
	Path   string `json:"path"`
	Type   string `json:"type" jsonschema:"file, directory, symlink or other"`
	Size   int64  `json:"size"`
	Target string `json:"target,omitempty"`
}

func newEntry(e inside.Entry) entry {
	kind := map[fs.FileMode]string{0: "file", fs.ModeDir: "directory", fs.ModeSymlink: "symlink"}[e.Mode.Type()]
	return entry{e.Path, cmp.Or(kind, "other"), e.Size, e.LinkTarget}
}

func (s *Session) writeFile(ctx context.Context, r writeRequest) (entry, error) {
	if r.Base64 {
		data, err := base64.StdEncoding.DecodeString(r.Content)
		if err != nil {
			return entry{}, fmt.Errorf("the content is not in base64: %w", err)
		}
		r.Content = string(data)
	}
	box, err := s.inside(ctx)
	if err != nil {
		return entry{}, err
	}
	written, err := box.Write(ctx, r.Path, strings.NewReader(r.Content))
	return newEntry(written), err
}

type listRequest struct {
	Path  string `json:"path,omitempty" jsonschema:"absolute, or relative to the project, which is the default"`
	Depth uint8  `json:"depth,omitempty" jsonschema:"how many levels to list; the default is 1"`
}

type listResult struct {
	Entries []entry `json:"entries"`
	LeftOut int     `json:"left_out,omitempty" jsonschema:"how many more there are"`
}

func (s *Session) listFiles(ctx context.Context, r listRequest) (listResult, error) {
	result := listResult{Entries: []entry{}}
	box, err := s.inside(ctx)
	if err != nil {
		return result, err
	}
	all, err := box.List(ctx, r.Path, uint32(max(r.Depth, 1)))
	for _, e := range all[:min(len(all), maxEntries)] {
		result.Entries = append(result.Entries, newEntry(e))
	}
	result.LeftOut = len(all) - len(result.Entries)
	return result, err
}

type snapshotRequest struct {
	Name string `json:"name,omitempty" jsonschema:"the snapshot's name; the default is latest"`
}

type snapshotResult struct {
	Name string `json:"name"`
	Note string `json:"note,omitempty"`
}

func (r snapshotRequest) name() (string, error) {
	if len(r.Name) > 128 {
		return "", errors.New("a snapshot's name has at most 128 bytes")
	}
	return cmp.Or(strings.TrimSpace(r.Name), "latest"), nil
}
