package guard

import (
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/host/jail"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/fusefs"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/undo"
)

// serverProcs leaves Go an idle processor beside the three that may wait for a request, a number which the server has
// chosen from the jail's two. With none idle, Go's monitor thread takes them back all the time, for a sixth of the guard's CPU.
const serverProcs = 4

// Main never returns if this process was started as a guard, and does nothing otherwise.
func Main() { jail.Main(processName, serve) }

func serve() error {
	signal.Ignore(unix.SIGPIPE) // If the shim is killed, the store is still to be left in order.
	var c Config
	if err := json.NewDecoder(os.Stdin).Decode(&c); err != nil {
		return err
	}
	workspace, err := beneath.OpenDir(workspaceDir)
	if err != nil {
		return err
	}
	dir, err := beneath.OpenDir(storeDir)
	if err != nil {
		return err
	}
	store, err := held.Open(dir, workspace, os.NewFile(fdLock, "lock"))
	if err != nil {
		return err
	}
	events := newOutbox(os.Stdout)
	defer events.flush()
	if c.MaxUndo > 0 {
		keeper, err := keepForUndo(c, undoDir, store, events.add)
		if err != nil {
			return err
		}
		defer keeper.Close()
	}
	if c.Overrides {
		store.OnRecord = reportOverrides(c, events.add)
	}
	f, err := fusefs.New(c, store, events.add)
	if err != nil {
		return err
	}
	server, err := fuse.NewServer(f, "/dev/fd/"+strconv.Itoa(fdFUSE), fusefs.MountOptions())
	if err != nil {
		return err
	}
	runtime.GOMAXPROCS(serverProcs)
	fmt.Println()
	go server.Serve()
	events.serveFlushes(os.Stdin) // However it ends, the parent is done with the guard.
	return f.Close()
}

// keepForUndo has the undo store in dir hear of each change that is made to the workspace of a store of held writes.
func keepForUndo(c Config, dir string, store *held.Store, report func(Event)) (*undo.Keeper, error) {
	keeper, err := undo.Keep(dir, store.Host, c.Root, c.MaxUndo, func(name string, why error) {
		report(Event{Path: []byte(name), Action: audit.ActionKeep, Outcome: audit.Failed, Error: why.Error()})
	})
	if err != nil {
		return nil, fmt.Errorf("open the store for undo: %w", err)
	}
	store.Host = store.Host.Observed(keeper)
	return keeper, nil
}
