package modelapi

import (
	"encoding/json"
	"slices"
)

type geminiTool struct{ FunctionDeclarations []named }

func (s *Server) gemini(body []byte) (output string, reply any, err error) {
	var request struct {
		Contents []struct {
			Parts []struct{ FunctionResponse json.RawMessage }
		}
		Tools            []geminiTool
		GenerationConfig struct{ ResponseMimeType string }
	}
	if err := json.Unmarshal(body, &request); err != nil {
		return "", nil, err
	}
	if n := len(request.Contents); n > 0 {
		for _, part := range request.Contents[n-1].Parts {
			output += string(part.FunctionResponse)
		}
	}

	const shell = "run_shell_command"
	part := object{"text": aside}
	switch {
	case request.GenerationConfig.ResponseMimeType == "application/json": // It asks which model to use, or who speaks next.
		part["text"] = encode(object{"reasoning": aside, "model_choice": "flash", "complexity_reasoning": aside, "complexity_score": 1, "next_speaker": "user"})
	case output != "":
		part["text"] = s.Answer
	case slices.ContainsFunc(request.Tools, func(t geminiTool) bool { return slices.Contains(t.FunctionDeclarations, named{shell}) }):
		part = object{"functionCall": object{"name": shell, "args": object{"command": s.Command}}, "thoughtSignature": "bGFi"}
	}
	return output, object{"candidates": []object{{"content": object{"role": "model", "parts": []object{part}}, "finishReason": "STOP"}}}, nil
}

func (s *Server) geminiStream(body []byte) (output string, reply any, err error) {
	if output, reply, err = s.gemini(body); err != nil {
		return "", nil, err
	}
	return output, []object{reply.(object)}, nil
}
