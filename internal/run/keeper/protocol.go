// Package keeper lets a command in a sandbox outlast the terminal that started it. Each command has a process on the
// host, its keeper, which always reads the output, keeps the last of it, and serves whoever attaches.
package keeper

import (
	"encoding/gob"
	"encoding/json"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/manager"
)

// version is that of the messages, and of the file that a command leaves. A keeper can be older than its client.
const version = 1

// The streams of output.
const (
	stdout = 1
	stderr = 2
)

// Info describes a command.
type Info struct {
	Args     []string  `json:"args"`
	Terminal bool      `json:"terminal,omitempty"`
	Started  time.Time `json:"started"`
	// Note is the starter's own, for whoever attaches.
	Note json.RawMessage `json:"note,omitempty"`
	// Attached counts the clients.
	Attached int `json:"-"`
}

// order is the first message to a new keeper.
type order struct {
	Options manager.Options
	Name    string
	// Command is in JSON, which leaves out its streams. Args are apart, since they need not be UTF-8.
	Command []byte
	Args    []string
	Note    []byte
	// Detached says that the starter wants no output.
	Detached bool
}

// hello is a keeper's first message on any connection.
type hello struct {
	Version int
	Info    Info
	Error   string
}

// request is a client's message.
type request struct {
	// One of these comes first. After Input, the connection carries only Data, so that it can block by itself.
	Attach, Input bool
	Data          []byte
	Size          *manager.Size
	Signal        int
}

// event is a keeper's message to a client that is attached.
type event struct {
	Stream int    `json:"stream"`
	Data   []byte `json:"data"`
	Exited bool   `json:"-"`
	Status int    `json:"-"`
}

// peer is one end of a connection.
type peer struct {
	conn    net.Conn
	decoder *gob.Decoder

	mu      sync.Mutex
	encoder *gob.Encoder
}

func newPeer(conn net.Conn) *peer {
	return &peer{conn: conn, decoder: gob.NewDecoder(conn), encoder: gob.NewEncoder(conn)}
}

func (p *peer) send(message any) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.encoder.Encode(message)
}

func receive[T any](p *peer) (message T, err error) {
	err = p.decoder.Decode(&message)
	return message, err
}

func checkVersion(v int) error {
	if v != version {
		return fmt.Errorf("the command was started by another release of agentbox (version %d of its protocol); use that one, or stop the sandbox", v)
	}
	return nil
}
