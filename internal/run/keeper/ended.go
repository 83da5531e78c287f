package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/util/atomicfile"
)

// ended is what the last command to end with nobody attached leaves, until someone has seen it.
type ended struct {
	Version int     `json:"v"`
	Info    Info    `json:"command"`
	Status  int     `json:"status"`
	Output  []event `json:"output"`
}

func endedPath(s *manager.Sandbox) string { return s.RunDir() + manager.KeptExtension }

func leave(s *manager.Sandbox, e ended) error {
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	return atomicfile.WriteNoSync(endedPath(s), data, 0o600)
}

// Forget drops what an earlier command has left.
func Forget(s *manager.Sandbox) { os.Remove(endedPath(s)) }

// Replay writes the last output of a command that ended with nobody attached, and returns its status. It fails with
// ErrNoCommand if there is none.
func Replay(s *manager.Sandbox, out, errOut io.Writer) (Info, int, error) {
	var e ended
	data, err := os.ReadFile(endedPath(s))
	if errors.Is(err, fs.ErrNotExist) {
		return e.Info, 0, ErrNoCommand
	} else if err == nil {
		err = json.Unmarshal(data, &e)
	}
	if err != nil {
		return e.Info, 0, fmt.Errorf("read the last command's output: %w", err)
	}
	if err := checkVersion(e.Version); err != nil {
		return e.Info, 0, err
	}
	for _, piece := range e.Output {
		if err := piece.writeTo(out, errOut); err != nil {
			return e.Info, 0, err
		}
	}
	Forget(s)
	return e.Info, e.Status, nil
}

func (e event) writeTo(out, errOut io.Writer) error {
	if e.Stream == stderr {
		out = errOut
	}
	_, err := out.Write(e.Data)
	return err
}
