package live

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/util/atomicfile"
	"github.com/agentbox/agentbox/policy"
)

const (
	stateVersion = 1
	// actionSeal stands for the seal among the changes, since what a revocation does depends on
	// which side of it that was made.
	actionSeal policy.Action = "seal"
)

// state is what a container keeps from one start to the next.
type state struct {
	Version   int              `json:"v"`
	Container engine.Container `json:"container"`
	// SetupEnds is fixed at the first start, so that restarting does not prolong the setup phase.
	SetupEnds time.Time       `json:"setup_ends,omitzero"`
	Changes   []policy.Change `json:"changes"`
	// Marked says that a marker was made for the setup phase, so the container is sealed if that is gone.
	Marked bool `json:"setup_marker,omitempty"`
	// Resumed is the id of the snapshot that the container has been resumed from, which happens only once.
	Resumed string `json:"resumed,omitempty"`
}

// loadState reads the state, with the seal that only the removal of its marker may have recorded.
func loadState(path string) (s state, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return s, err
	}
	if err := json.Unmarshal(data, &s); err != nil {
		return s, fmt.Errorf("%s is damaged: %w", path, err)
	}
	if s.Version != stateVersion {
		return s, fmt.Errorf("%s has version %d, and this release of agentbox reads only %d", path, s.Version, stateVersion)
	}
	if s.Changes == nil {
		return s, fmt.Errorf("%s is damaged: it has no list of changes", path)
	}
	if !s.Marked || s.sealed() {
		return s, nil
	}
	inSetup, err := markerFor(path).exists()
	if !inSetup {
		s.Changes = append(s.Changes, policy.Change{Action: actionSeal})
	}
	return s, err
}

// Owner returns the container whose state is in a file.
func Owner(path string) (engine.Container, error) {
	s, err := loadState(path)
	return s.Container, err
}

// Resumed returns the id of the snapshot that the container whose state is in a file has run from, or "".
func Resumed(path string) (string, error) {
	s, err := loadState(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return s.Resumed, err
}

// ForgetResumed lets the container whose state is in a file resume a snapshot again. It must not be running, and its
// files must be those of its image.
func ForgetResumed(path string) error {
	s, err := loadState(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && s.Resumed == "" {
		return nil
	} else if err != nil {
		return err
	}
	s.Resumed = ""
	return s.save(path)
}

// Copy gives a container that has never run the state of another, but for which snapshot that has resumed.
func Copy(from, to string, owner engine.Container) error {
	s, err := loadState(from)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	s.Container, s.Resumed, s.Marked = owner, "", false
	return s.save(to)
}

// lastRequest returns the rules that a program has asked for, which are none at first.
func (s state) lastRequest() policy.Change {
	for _, c := range slices.Backward(s.Changes) {
		if c.Action == policy.ActionRequest {
			return c
		}
	}
	return policy.Change{Action: policy.ActionRequest}
}

// with returns the changes with one more. A request replaces the one just before it, so that the list stays short,
// but not the first exclusive one, whose effect on the setup phase lasts.
func (s state) with(c policy.Change) []policy.Change {
	kept, last := s.Changes, len(s.Changes)-1
	if c.Action == policy.ActionRequest && last >= 0 && kept[last].Action == c.Action &&
		slices.IndexFunc(kept, policy.Change.IsExclusive) != last {
		kept = kept[:last]
	}
	return append(slices.Clone(kept), c)
}

// Sealed reports whether the container whose state is in a file is known to have been sealed.
func Sealed(path string) bool {
	s, err := loadState(path)
	return err == nil && s.sealed()
}

// Remove removes a container's state, so that it would start afresh.
func Remove(path string) error {
	if err := markerFor(path).remove(); err != nil {
		return err
	}
	return os.Remove(path)
}

func (s state) sealed() bool { return slices.Contains(s.Changes, policy.Change{Action: actionSeal}) }

// writeFile is a variable so that tests can fill the disk.
var writeFile = atomicfile.Write

// save is atomic and durable: a revocation must outlast a loss of power.
func (s state) save(path string) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return writeFile(path, data, 0o600)
}
