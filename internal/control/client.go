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

// Flush is Status, but returns only once the log file has the counts of repeated records.
func (s Socket) Flush() (Status, error) { return s.call(request{Operation: opFlush}) }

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
	conn, err := s.dial()
	if err != nil {
		return Status{}, err
	}
	defer conn.Close()
	r.Version = version
	var answer reply
	if err = errors.Join(conn.SetDeadline(time.Now().Add(patience)), json.NewEncoder(conn).Encode(r)); err == nil {
		err = json.NewDecoder(conn).Decode(&answer)
	}
	switch {
	case err != nil:
		return Status{}, fmt.Errorf("the sandbox's shim did not answer: %w", err)
	case answer.Error != "":
		return Status{}, errors.New(answer.Error)
	}
	return answer.Status, nil
}
