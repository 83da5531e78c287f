package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/agentbox/agentbox/policy"
)

// ErrNotRunning is the error for a sandbox that has no shim, or no VM any more.
var ErrNotRunning = errors.New("the sandbox is not running")

// Status returns the sandbox's state.
func (s Socket) Status() (Status, error) { return s.call(request{Operation: opStatus}) }

// Flush is Status, but returns only once the log file accounts for every event so far.
func (s Socket) Flush() (Status, error) {
	status, err := s.call(request{Operation: opFlush})
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return s.call(request{Operation: opFlush}) // A shim that ends resets the connections that it has not yet taken.
	}
	return status, err
}

// Running reports whether the sandbox's VM is known to be running.
func (s Socket) Running() bool {
	status, err := s.Status()
	return err == nil && status.Running
}

// Apply returns once a change is in force.
func (s Socket) Apply(c policy.Change) error {
	_, err := s.call(request{Operation: opApply, Change: c})
	return err
}

// Seal returns once the setup phase has ended.
func (s Socket) Seal() error {
	_, err := s.call(request{Operation: opSeal})
	return err
}

// Suspend returns once the sandbox's memory is on disk.
func (s Socket) Suspend() error {
	_, err := s.call(request{Operation: opSuspend})
	return err
}

// Resume returns once the sandbox runs.
func (s Socket) Resume() error {
	_, err := s.call(request{Operation: opResume})
	return err
}

// Save returns once the sandbox has been saved as a snapshot.
func (s Socket) Save(name string, report func(Progress)) (Saved, error) {
	answer, err := s.exchange(request{Operation: opSave, Name: name}, report)
	return answer.Saved, err
}

// RemoveIfStale removes a socket that a killed shim has left.
func (s Socket) RemoveIfStale() error {
	conn, err := s.dial()
	if err == nil {
		return conn.Close()
	}
	if errors.Is(err, ErrNotRunning) {
		err = os.Remove(string(s))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (s Socket) dial() (net.Conn, error) {
	conn, err := net.DialTimeout("unix", string(s), patience)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, ErrNotRunning
	}
	return conn, err
}

func (s Socket) call(r request) (Status, error) {
	answer, err := s.exchange(r, func(Progress) {})
	return answer.Status, err
}

func (s Socket) exchange(r request, report func(Progress)) (reply, error) {
	conn, err := s.dial()
	if err != nil {
		return reply{}, err
	}
	defer conn.Close()
	r.Version = version
	if !r.Operation.isLong() {
		_ = conn.SetDeadline(time.Now().Add(patience)) // It fails only on a closed connection.
	}
	err = json.NewEncoder(conn).Encode(r)
	for replies := json.NewDecoder(conn); err == nil; {
		var answer reply
		switch err = replies.Decode(&answer); {
		case err != nil:
		case answer.Error != "":
			return reply{}, errors.New(answer.Error)
		case answer.Progress == nil:
			return answer, nil
		default:
			report(*answer.Progress)
		}
	}
	return reply{}, fmt.Errorf("the sandbox's shim did not answer: %w", err)
}
