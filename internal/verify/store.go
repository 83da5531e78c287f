package verify

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/util/atomicfile"
)

const version = 1

// storeOf returns where a sandbox's results are. No guard can see it, and it is pruned with the log.
func storeOf(b boxes.Box) string { return filepath.Join(b.Held, "verify") }

func save(b boxes.Box, v report.Verification) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(storeOf(b), 0o700); err != nil {
		return err
	}
	return atomicfile.Create(filepath.Join(storeOf(b), v.Time.UTC().Format("20060102T150405.000000000")+".json"), data, 0o600)
}

// List returns those of a sandbox's results that can be read, oldest first, also with an error.
func List(b boxes.Box) (all []report.Verification, err error) {
	entries, _ := os.ReadDir(storeOf(b)) // Most sandboxes have none.
	for _, e := range entries {
		if filepath.Ext(e.Name()) != ".json" {
			continue
		}
		var v report.Verification
		file := filepath.Join(storeOf(b), e.Name())
		data, failure := os.ReadFile(file)
		if failure == nil {
			failure = json.Unmarshal(data, &v)
		}
		if failure == nil && v.Version != version {
			failure = fmt.Errorf("it is of version %d; upgrade agentbox", v.Version)
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("read the verification in %s: %w", file, failure))
		} else {
			all = append(all, v)
		}
	}
	return all, err
}
