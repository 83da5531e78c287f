package vmm

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"sync/atomic"
)

// monitor speaks QMP. It takes one command at a time.
type monitor struct {
	conn    net.Conn
	replies chan reply
	// migrations has the final status of each.
	migrations chan string
	// pausing says that the VM is meant to stop running.
	pausing atomic.Bool
}

type reply struct {
	Event  string
	Data   struct{ Status string }
	Return *struct{ Status string }
	Error  *struct{ Desc string }
}

func newMonitor(conn net.Conn) *monitor {
	return &monitor{conn: conn, replies: make(chan reply, 1), migrations: make(chan string, 1)}
}

// listen calls fail if QEMU pauses the VM by itself, which is how it answers an error from KVM.
func (m *monitor) listen(fail func(error)) {
	for lines := bufio.NewScanner(m.conn); lines.Scan(); {
		var r reply
		switch _ = json.Unmarshal(lines.Bytes(), &r); { // What cannot be read matches no case.
		case r.Event == "STOP" && !m.pausing.Load(), r.Return != nil && r.Return.Status == "internal-error":
			fail(errAccelerator)
		case r.Event == "MIGRATION" && (r.Data.Status == "completed" || r.Data.Status == "failed"):
			offer(m.migrations, r.Data.Status)
		case r.Return != nil || r.Error != nil:
			offer(m.replies, r)
		}
	}
}

// offer never blocks, whatever QEMU sends.
func offer[T any](to chan T, value T) {
	select {
	case to <- value:
	default:
	}
}

// run runs a command. Its arguments are JSON, without the outer braces.
func (m *monitor) run(ctx context.Context, command, arguments string) error {
	if _, err := fmt.Fprintf(m.conn, `{"execute":%q,"arguments":{%s}}`, command, arguments); err != nil {
		<-ctx.Done() // QEMU is gone, and that is the better account.
	}
	select {
	case r := <-m.replies:
		if r.Error != nil {
			return fmt.Errorf("%s: %q", command, r.Error.Desc)
		}
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// migrate moves the state of the VM's devices to or from its state file, and waits for that. Memory is
// left out, since the caller has the file that holds it.
func (m *monitor) migrate(ctx context.Context, command string) error {
	const capabilities = `"capabilities":[{"capability":"events","state":true},{"capability":"x-ignore-shared","state":true}]`
	if err := m.run(ctx, "migrate-set-capabilities", capabilities); err != nil {
		return err
	}
	if err := m.run(ctx, command, `"uri":"file:/dev/fdset/3"`); err != nil {
		return err
	}
	select {
	case status := <-m.migrations:
		if status != "completed" {
			return fmt.Errorf("%s %s", command, status)
		}
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
