package shim

import (
	"os"
	"strings"
	"testing"
)

func bundleWith(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(dir+"/"+name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// After an upgrade, a new program cleans up after an old shim. So this text must always be understood.
const recordVersion1 = `{"v":1,"id":"c","shim_pid":7,"pid":8,"mounted":true,
	"cgroup":{"name":"/default/c","dirs":{"":"/sys/fs/cgroup/default/c"},"homes":{"":"/sys/fs/cgroup/x"}},
	"owner":true,"hooked":true,"exit":{"status":42,"at":"2026-01-02T03:04:05Z"}}`

func TestAVersion1RecordIsReleasedOnce(t *testing.T) {
	bundle := bundleWith(t, map[string]string{
		recordFile:    recordVersion1,
		"config.json": `{"hooks": {"poststop": [{"path": "/bin/false"}, {"path": "/bin/sh", "args": ["sh", "-c", "cat >> ran"]}]}}`,
	})
	r, err := loadRecord(bundle)
	if err != nil || r.ShimPid != 7 || r.Pid != 8 || !r.Mounted || r.Exit.Status != 42 || r.Cgroup.Dirs[""] != "/sys/fs/cgroup/default/c" {
		t.Fatalf("got %+v, %v", r, err)
	}
	for range 2 {
		if err := r.release(t.Context(), false); err != nil {
			t.Fatal(err)
		}
	}
	if ran, _ := os.ReadFile(bundle + "/ran"); strings.Count(string(ran), `"id":"c","status":"stopped"`) != 1 {
		t.Errorf("the hook after the failing one was given %q", ran)
	}
	if r, err := loadRecord(bundle); r != nil || err != nil {
		t.Errorf("afterwards there is still %+v, %v", r, err)
	}
}

func TestARecordFromALaterReleaseIsRefused(t *testing.T) {
	if _, err := loadRecord(bundleWith(t, map[string]string{recordFile: `{"v":2}`})); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v", err)
	}
}
