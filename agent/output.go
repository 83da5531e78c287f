package agent

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

const (
	// maxUnread bounds the output that is kept for a command which nobody is reading. The oldest is dropped.
	maxUnread = 1 << 20
	// maxPipe is the most that a pipe can hold.
	maxPipe = 1 << 20
	// frameCost is what a frame takes beyond its data.
	frameCost = 256
)

// output hands what a command writes to the operations that follow it, at the pace of the slowest.
type output struct {
	// ended is closed once exit is set.
	ended chan struct{}
	exit  *api.CommandExit

	mu      sync.Mutex
	readers []*operation
	// unread has what no reader has been sent.
	unread     []*api.Frame
	unreadSize int
}

func newOutput() *output { return &output{ended: make(chan struct{})} }

func cost(f *api.Frame) int { return len(f.Data) + len(f.Stderr) + frameCost }

// subscribe sends the command's pid, what is unread, and all later output.
func (out *output) subscribe(o *operation, info *api.Command) {
	out.mu.Lock()
	defer out.mu.Unlock()
	// No more than this, which the stream can take before the host reads.
	if o.send(&api.Frame{Command: &api.Command{Pid: info.Pid, Terminal: info.Terminal}}) != nil {
		return
	}
	for len(out.unread) > 0 {
		if o.send(out.unread[0]) != nil {
			return
		}
		out.dropOldest()
	}
	out.readers = append(out.readers, o)
}

func (out *output) dropOldest() {
	out.unreadSize -= cost(out.unread[0])
	out.unread[0], out.unread = nil, out.unread[1:]
}

func (out *output) publish(f *api.Frame) {
	out.mu.Lock()
	defer out.mu.Unlock()
	out.readers = slices.DeleteFunc(out.readers, func(o *operation) bool { return o.send(f) != nil })
	if len(out.readers) > 0 {
		return
	}
	out.unread = append(out.unread, &api.Frame{Data: bytes.Clone(f.Data), Stderr: bytes.Clone(f.Stderr)})
	for out.unreadSize += cost(f); out.unreadSize > maxUnread; {
		out.dropOldest()
	}
}

func (out *output) end(exit *api.CommandExit) {
	out.exit = exit
	close(out.ended)
}

// wait follows subscribe, and sends the exit.
func (out *output) wait(o *operation) error {
	select {
	case <-out.ended:
		return o.send(&api.Frame{Exit: out.exit})
	case <-o.stream.hungUp.Done():
		out.mu.Lock()
		defer out.mu.Unlock()
		out.readers = slices.DeleteFunc(out.readers, func(other *operation) bool { return other == o })
		return io.ErrClosedPipe
	}
}

// copyFrom reads a command's standard output and error. After its exit, drain returns once all that it wrote is
// published. It does not wait for what the command has left running, whose output is dropped from then on.
func (out *output) copyFrom(sources []*os.File) (drain func()) {
	var copying sync.WaitGroup
	for i, source := range sources {
		copying.Go(func() {
			publish := func(data []byte) { out.publish(&api.Frame{Data: data}) }
			if i > 0 {
				publish = func(data []byte) { out.publish(&api.Frame{Stderr: data}) }
			}
			if stillOpen := copyOutput(source, publish); stillOpen {
				go relay(io.Discard, source, source.Close)
			} else {
				source.Close()
			}
		})
	}
	return func() {
		for _, source := range sources {
			_ = source.SetReadDeadline(time.Now().Add(quiet)) // It fails if the source has ended.
		}
		copying.Wait()
	}
}

// copyOutput copies until the source ends, or until its deadline and then as much as it held.
func copyOutput(source *os.File, publish func([]byte)) (stillOpen bool) {
	buffer := make([]byte, 32<<10)
	for paced := (&batched{Reader: source}); ; {
		n, err := paced.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		} else if err != nil {
			return false
		}
		publish(buffer[:n])
	}
	for left, n := maxPipe, 1; left > 0 && n > 0; left -= n {
		n = 0
		_ = withDescriptor(source, func(fd int) (err error) { n, err = unix.Read(fd, buffer); return err })
		if n > 0 {
			publish(buffer[:n])
		}
	}
	return source.SetReadDeadline(time.Time{}) == nil
}
