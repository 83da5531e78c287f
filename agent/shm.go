package agent

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

const sharedMemoryDir = "/run/shm"

// mountSharedMemory returns the path of a tmpfs, which it mounts for the first container that asks.
// It stays for the guest's life, as a pod's does on a host.
func mountSharedMemory(m *api.SharedMemory) (string, error) {
	dir := filepath.Join(sharedMemoryDir, fmt.Sprint(m.Id))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	return dir, mount("shm", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprintf("mode=1777,size=%d", m.Size))
}
