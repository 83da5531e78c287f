package modelapi

import (
	"encoding/json"
	"slices"
)

type named struct{ Name string }

func (s *Server) anthropic(body []byte) (output string, reply any, err error) {
	var request struct {
		Model    string
		Stream   bool
		Tools    []named
		Messages []struct {
			Role    string
			Content json.RawMessage
		}
	}
	if err := json.Unmarshal(body, &request); err != nil {
		return "", nil, err
	}
	for _, message := range request.Messages {
		if message.Role != "user" {
			continue
		}
		var blocks []struct {
			Type    string
			Content json.RawMessage
		}
		_ = json.Unmarshal(message.Content, &blocks) // It may be a string.
		output = ""
		for _, block := range blocks {
			if block.Type == "tool_result" {
				output = string(block.Content)
			}
		}
	}

	message := object{"id": newID("msg"), "type": "message", "role": "assistant", "model": request.Model, "content": []object{}, "usage": object{"input_tokens": 1, "output_tokens": 1}}
	block, delta, stop := object{"type": "text", "text": ""}, object{"type": "text_delta", "text": aside}, "end_turn"
	switch {
	case !request.Stream:
		message["content"], message["stop_reason"] = []object{{"type": "text", "text": aside}}, stop
		return output, message, nil
	case output != "":
		delta["text"] = s.Answer
	case slices.Contains(request.Tools, named{"Bash"}):
		block, stop = object{"type": "tool_use", "id": newID("toolu"), "name": "Bash", "input": object{}}, "tool_use"
		delta = object{"type": "input_json_delta", "partial_json": encode(object{"command": s.Command})}
	}
	return output, []object{
		{"type": "message_start", "message": message},
		{"type": "content_block_start", "index": 0, "content_block": block},
		{"type": "content_block_delta", "index": 0, "delta": delta},
		{"type": "content_block_stop", "index": 0},
		{"type": "message_delta", "delta": object{"stop_reason": stop}, "usage": object{"output_tokens": 1}},
		{"type": "message_stop"},
	}, nil
}
