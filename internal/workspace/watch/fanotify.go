package watch

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// handle is how fanotify names a directory: by its file system's id, and a file handle.
type handle struct {
	fs    unix.Fsid
	kind  int32
	bytes string
}

func handleOf(fd int) (handle, error) {
	var st unix.Statfs_t
	if err := unix.Fstatfs(fd, &st); err != nil {
		return handle{}, err
	}
	// With this flag, from Linux 6.5, overlayfs and FUSE have handles too.
	const atHandleFID = 0x200
	h, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH|atHandleFID)
	if err != nil {
		if h, _, err = unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH); err != nil {
			return handle{}, err
		}
	}
	return handle{st.Fsid, h.Type(), string(h.Bytes())}, nil
}

// event is something that happened to a name in a directory. The name of the directory itself is ".".
type event struct {
	mask uint32
	pid  int
	dir  handle
	name string
}

// parse reads events as fanotify(7) lays them out for FAN_REPORT_DFID_NAME.
func parse(data []byte) (events []event) {
	for len(data) > 0 {
		var meta unix.FanotifyEventMetadata
		if _, err := binary.Decode(data, binary.NativeEndian, &meta); err != nil {
			break
		}
		var info struct {
			Header [4]byte
			FS     unix.Fsid
			Size   uint32
			Kind   int32
		}
		e, rest := event{mask: uint32(meta.Mask), pid: int(meta.Pid)}, data[meta.Metadata_len:meta.Event_len]
		if n, err := binary.Decode(rest, binary.NativeEndian, &info); err == nil { // An overflow has none.
			rest = rest[n:]
			e.dir, e.name = handle{info.FS, info.Kind, string(rest[:info.Size])}, unix.ByteSliceToString(rest[info.Size:])
		}
		events, data = append(events, e), data[meta.Event_len:]
	}
	return events
}

// helpers tells the processes through which the guest writes from all others. An OCI hook descends from this one too.
type helpers struct {
	names []string
	// known has when each was last found to be one. That is believed only briefly, since pids are used again.
	known map[int]time.Time
}

func (h helpers) has(pid int) bool {
	if time.Since(h.known[pid]) < time.Second {
		return true
	}
	delete(h.known, pid)
	name, parent := describe(pid)
	if !slices.Contains(h.names, name) {
		return false
	}
	for parent > 1 && parent != os.Getpid() {
		_, parent = describe(parent)
	}
	if parent != os.Getpid() {
		return false
	}
	h.known[pid] = time.Now()
	return true
}

// describe returns nothing for a process that is gone.
func describe(pid int) (name string, parent int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	start, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	var state string
	if _, err := fmt.Sscan(string(stat[end+1:]), &state, &parent); err != nil {
		return "", 0
	}
	return string(stat[start+1 : end]), parent
}
