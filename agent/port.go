package agent

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"
)

// port is the virtio-serial port that leads to the host.
type port struct {
	*os.File
	heard bool
}

// openPort waits for the port, which the kernel adds in the background.
func openPort() (*port, error) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		names, _ := filepath.Glob("/dev/vport*") // It fails only on a bad pattern.
		if len(names) == 0 {
			continue
		}
		if f, err := os.OpenFile(names[0], os.O_RDWR, 0); err == nil {
			return &port{File: f}, nil
		}
	}
	return nil, errors.New("the VM has no virtio-serial port")
}

// Read hides the end-of-file that a port gives until the kernel has learnt that the host is connected.
func (p *port) Read(b []byte) (int, error) {
	for {
		n, err := p.File.Read(b)
		if p.heard || !errors.Is(err, io.EOF) {
			p.heard = true
			return n, err
		}
		time.Sleep(2 * time.Millisecond)
	}
}
