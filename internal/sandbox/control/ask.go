package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/agentbox/agentbox/internal/network/ask"
)

// Questions is the part of a [Sandbox] that has its waiting requests.
type Questions interface {
	Pending() []ask.Pending
	Answer(id string, answer ask.Answer) error
	// Attach is [ask.Queue.Attach]. Its context ends if the caller hangs up.
	Attach(ctx context.Context, report func([]ask.Pending))
}

const (
	opPending operation = "pending"
	opAnswer  operation = "answer"
	opAttach  operation = "attach"
)

// Pending returns what waits for a person, oldest first.
func (s Socket) Pending() ([]ask.Pending, error) {
	answer, err := s.exchange(request{Operation: opPending}, func(Progress) {})
	return append([]ask.Pending{}, answer.Pending...), err
}

// Answer returns once an answer is in force.
func (s Socket) Answer(id string, answer ask.Answer) error {
	_, err := s.call(request{Operation: opAnswer, Name: id, Answer: answer})
	return err
}

// Attach tells the sandbox that someone is there to answer, until ctx ends or this process does. It returns
// once that is in force. The channel has the latest list of what waits, and is closed when the attachment ends.
func (s Socket) Attach(ctx context.Context) (<-chan []ask.Pending, error) {
	conn, err := s.dial()
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	replies, lists := json.NewDecoder(conn), make(chan []ask.Pending, 1)
	receive := func() error {
		var answer reply
		if err := replies.Decode(&answer); err != nil {
			return fmt.Errorf("the sandbox's shim did not answer: %w", err)
		}
		if answer.Error != "" {
			return errors.New(answer.Error)
		}
		select {
		case <-lists:
		default:
		}
		lists <- answer.Pending
		return nil
	}
	_ = conn.SetDeadline(time.Now().Add(patience)) // It fails only on a closed connection.
	if err = json.NewEncoder(conn).Encode(request{Version: version, Operation: opAttach}); err == nil {
		err = receive()
	}
	_ = conn.SetDeadline(time.Time{})
	go func() {
		defer close(lists)
		defer conn.Close()
		defer stop()
		for connected := err == nil; connected; {
			connected = receive() == nil
		}
	}()
	return lists, err
}
