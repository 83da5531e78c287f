package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"
)

const (
	opPublish operation = "publish"
	// After the reply to opDial, the connection carries the guest's bytes.
	opDial operation = "dial"
)

// Port is a TCP port of the host's loopback, and the guest's that it leads to.
type Port struct {
	Host  uint16 `json:"host"`
	Guest uint16 `json:"guest"`
}

// Address returns where to connect on the host.
func (p Port) Address() string { return fmt.Sprintf("127.0.0.1:%d", p.Host) }

// Ports is a [Sandbox] whose TCP ports can be reached.
type Ports interface {
	Publish(Port) (Port, error)
	// Relay connects to a port of the guest's, calls connected, and then joins it to peer until they end.
	Relay(ctx context.Context, port uint16, peer net.Conn, connected func()) error
}

// Publish makes a port of the host's loopback, or any free one for 0, lead to one of the guest's until the sandbox stops.
func (s Socket) Publish(host, guest uint16) (Port, error) {
	answer, err := s.exchange(request{Operation: opPublish, Port: Port{host, guest}}, func(Progress) {})
	return answer.Port, err
}

// Dial connects to a port of the guest's loopback, within the same bounds as Publish, and opens none on the host.
func (s Socket) Dial(port uint16) (_ *net.UnixConn, err error) {
	conn, err := s.dial()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			conn.Close()
		}
	}()
	_ = conn.SetDeadline(time.Now().Add(2 * patience)) // These fail only on a closed connection.
	defer func() { _ = conn.SetDeadline(time.Time{}) }()
	err = json.NewEncoder(conn).Encode(request{Version: version, Operation: opDial, Port: Port{Guest: port}})
	// A byte at a time, since the guest may speak first.
	var line []byte
	for next := []byte{0}; err == nil && next[0] != '\n'; line = append(line, next[0]) {
		_, err = conn.Read(next)
	}
	var answer reply
	if err == nil {
		err = json.Unmarshal(line, &answer)
	}
	if err != nil {
		return nil, fmt.Errorf("the sandbox's shim did not answer: %w", err)
	} else if answer.Error != "" {
		return nil, errors.New(answer.Error)
	}
	return conn.(*net.UnixConn), nil
}

// answerPorts reports whether the request was its to answer.
func answerPorts(ctx context.Context, r request, conn *net.UnixConn, sandbox Sandbox, send func(reply)) bool {
	ports, ok := sandbox.(Ports)
	if !ok || r.Version != version {
		return false
	}
	var out reply
	var err error
	switch r.Operation {
	case opPublish:
		out.Port, err = ports.Publish(r.Port)
	case opDial:
		err = ports.Relay(ctx, r.Port.Guest, conn, func() {
			send(reply{})
			_ = conn.SetDeadline(time.Time{}) // It fails only on a closed connection.
		})
		if err == nil {
			return true
		}
	default:
		return false
	}
	if err != nil {
		out.Error = err.Error()
	}
	send(out)
	return true
}
