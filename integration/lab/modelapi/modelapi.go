// Package modelapi is a scripted stand-in for the APIs of Anthropic, OpenAI and Google, good enough for their own
// coding agents. In each conversation the model calls the agent's shell tool once, and then answers.
package modelapi

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// Hosts are the names that the agents call.
var Hosts = []string{"api.anthropic.com", "platform.claude.com", "api.openai.com", "generativelanguage.googleapis.com"}

// Server is the API. Set its fields before the first request.
type Server struct {
	// Keys are the credentials that it accepts.
	Keys []string
	// Command is what the model has the agent run, and Answer what it says when it has seen the output.
	Command, Answer string

	mu    sync.Mutex
	turns []Turn
}

// Turn is a request for a completion.
type Turn struct {
	Host, Key string
	// Body is all that the agent sent, and Output the part that is the command's output, if it has run.
	Body, Output string
}

// Turns returns the requests so far, also those that had a wrong key.
func (s *Server) Turns() []Turn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.turns)
}

type object = map[string]any

// aside answers what an agent asks besides the task, such as a title for the conversation.
const aside = "A task"

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var complete func(body []byte) (output string, reply any, err error)
	switch path := r.URL.Path; {
	case path == "/v1/messages":
		complete = s.anthropic
	case path == "/v1/responses":
		complete = (&conversation{Server: s}).openAI
	case strings.HasSuffix(path, ":generateContent"):
		complete = s.gemini
	case strings.HasSuffix(path, ":streamGenerateContent"):
		complete = s.geminiStream
	case strings.HasSuffix(path, "/hello"): // Claude Code exits if it cannot reach these.
		reply(w, object{})
		return
	default:
		http.NotFound(w, r)
		return
	}
	switch {
	case !slices.Contains(s.Keys, keyOf(r)):
		s.record(r, nil, "")
		http.Error(w, `{"error": {"type": "authentication_error", "message": "wrong key"}}`, http.StatusUnauthorized)
		return
	case r.Header.Get("Upgrade") != "":
		s.serveWebSocket(w, r)
		return
	}
	body, err := readBody(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	output, answer, err := complete(body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.record(r, body, output)
	reply(w, answer)
}

func (s *Server) record(r *http.Request, body []byte, output string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.turns = append(s.turns, Turn{Host: r.Host, Key: keyOf(r), Body: string(body), Output: output})
}

// keyOf joins all the credentials of a request, so that one too many is a wrong key.
func keyOf(r *http.Request) string {
	return r.Header.Get("X-Api-Key") + r.Header.Get("X-Goog-Api-Key") + strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
}

func readBody(r *http.Request) ([]byte, error) {
	if r.Header.Get("Content-Encoding") != "zstd" {
		return io.ReadAll(r.Body)
	}
	decoder, err := zstd.NewReader(r.Body)
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	return io.ReadAll(decoder)
}

// reply sends a list as server-sent events, and anything else as one JSON value.
func reply(w http.ResponseWriter, answer any) {
	events, ok := answer.([]object)
	if !ok {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, encode(answer))
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for _, event := range events {
		if kind, ok := event["type"]; ok {
			fmt.Fprintf(w, "event: %s\n", kind)
		}
		fmt.Fprintf(w, "data: %s\n\n", encode(event))
	}
}

func encode(v any) string {
	data, _ := json.Marshal(v) // It is made of maps, lists and strings.
	return string(data)
}

func newID(prefix string) string { return prefix + "_" + rand.Text() }
