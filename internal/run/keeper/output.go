package keeper

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxKept is how much of a command's last output a client gets when it attaches.
	maxKept = 256 << 10
	// chunkCost is charged for each piece besides its bytes, so that many small ones are bounded too.
	chunkCost = 16
	// stallLimit is how long a terminal may hold its command up, as one behind a dead SSH connection would for ever.
	// A pipe may do so for as long as it likes, since its reader expects every byte.
	stallLimit = 30 * time.Second
)

// output sends a command's output to every client, and keeps the last of it.
type output struct {
	terminal bool
	attached atomic.Int32

	mu      sync.Mutex
	kept    []event
	size    int
	clients map[*peer]bool
}

func newOutput(terminal bool) *output { return &output{terminal: terminal, clients: map[*peer]bool{}} }

type streamWriter struct {
	o      *output
	stream int
}

func (o *output) writer(stream int) io.Writer { return streamWriter{o, stream} }

func (w streamWriter) Write(data []byte) (int, error) {
	o, e := w.o, event{Stream: w.stream, Data: bytes.Clone(data)}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.kept, o.size = append(o.kept, e), o.size+len(data)+chunkCost
	for o.size > maxKept && len(o.kept) > 1 {
		o.size -= len(o.kept[0].Data) + chunkCost
		o.kept[0], o.kept = event{}, o.kept[1:]
	}
	for client := range o.clients {
		o.sendLocked(client, e)
	}
	return len(data), nil
}

func (o *output) sendLocked(client *peer, e event) {
	if o.terminal {
		_ = client.conn.SetWriteDeadline(time.Now().Add(stallLimit)) // It fails only on a closed connection.
	}
	if client.send(e) != nil {
		client.conn.Close()
		o.removeLocked(client)
	}
}

// add sends a client what is kept, and then all that follows.
func (o *output) add(client *peer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.addLocked(client)
}

func (o *output) addLocked(client *peer) {
	o.clients[client] = true
	o.attached.Store(int32(len(o.clients)))
	for _, e := range o.kept {
		o.sendLocked(client, e)
	}
}

func (o *output) remove(client *peer) {
	client.conn.Close() // This ends a write to it, which has the lock.
	o.mu.Lock()
	defer o.mu.Unlock()
	o.removeLocked(client)
}

func (o *output) removeLocked(client *peer) {
	delete(o.clients, client)
	o.attached.Store(int32(len(o.clients)))
}

func (o *output) sayExited(status int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for client := range o.clients {
		o.sendLocked(client, event{Exited: true, Status: status})
	}
}
