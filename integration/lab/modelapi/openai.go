package modelapi

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/net/websocket"
)

// conversation is the state of a connection to the Responses API. On a WebSocket, only the first request lists the tools.
type conversation struct {
	*Server
	tools map[string]bool
}

// item is an entry of a request's input or tools. Either may hold a group of tools.
type item struct {
	Type, Name string
	Tools      []item
	Output     json.RawMessage
}

func (c *conversation) noteTools(items []item) {
	for _, entry := range items {
		if entry.Type == "function" || entry.Type == "custom" {
			c.tools[entry.Name] = true
		}
		c.noteTools(entry.Tools)
	}
}

func (c *conversation) openAI(body []byte) (output string, reply any, err error) {
	request := struct {
		Generate     bool
		Input, Tools []item
	}{Generate: true}
	if err := json.Unmarshal(body, &request); err != nil {
		return "", nil, err
	}
	if c.tools == nil {
		c.tools = map[string]bool{}
	}
	c.noteTools(request.Tools)
	c.noteTools(request.Input)
	if n := len(request.Input); n > 0 && strings.HasSuffix(request.Input[n-1].Type, "_call_output") {
		output = string(request.Input[n-1].Output)
	}

	say := func(text string) object {
		return object{"type": "message", "role": "assistant", "id": newID("msg"), "content": []object{{"type": "output_text", "text": text}}}
	}
	arguments, answer := encode(object{"cmd": c.Command, "yield_time_ms": 30_000}), say(aside)
	switch {
	case output != "":
		answer = say(c.Answer)
	case c.tools["exec_command"]:
		answer = object{"type": "function_call", "call_id": newID("call"), "name": "exec_command", "arguments": arguments}
	case c.tools["exec"]: // Newer models reach the shell through a script.
		script := fmt.Sprintf("// @exec: {\"yield_time_ms\": 120000}\ntext(await tools.exec_command(%s))", arguments)
		answer = object{"type": "custom_tool_call", "call_id": newID("call"), "name": "exec", "input": script}
	}
	response := object{"id": newID("resp")}
	events := []object{{"type": "response.created", "response": response}}
	if request.Generate { // If not, the agent is only warming the connection up.
		events = append(events, object{"type": "response.output_item.done", "output_index": 0, "item": answer})
	}
	return output, append(events, object{"type": "response.completed", "response": response}), nil
}

func (s *Server) serveWebSocket(w http.ResponseWriter, r *http.Request) {
	websocket.Server{Handler: func(conn *websocket.Conn) {
		c := conversation{Server: s}
		for requests := json.NewDecoder(conn); ; {
			var body json.RawMessage
			if requests.Decode(&body) != nil {
				return
			}
			output, events, err := c.openAI(body)
			if err != nil {
				return
			}
			s.record(r, body, output)
			for _, event := range events.([]object) {
				_ = websocket.JSON.Send(conn, event) // The next read fails too.
			}
		}
	}}.ServeHTTP(w, r)
}
