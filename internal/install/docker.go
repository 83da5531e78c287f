package install

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"

	"github.com/tidwall/sjson"
)

// dockerConfig is the part of daemon.json that matters here.
type dockerConfig struct {
	DefaultRuntime string `json:"default-runtime"`
	Runtimes       map[string]struct {
		Type string `json:"runtimeType"`
	} `json:"runtimes"`
}

// parseDocker returns the file's JSON, without the byte-order mark that Docker also allows.
func parseDocker(file []byte) (text []byte, config dockerConfig, err error) {
	if text = bytes.TrimSpace(bytes.TrimPrefix(file, []byte("\ufeff"))); len(text) == 0 {
		text = []byte("{}")
	}
	err = json.Unmarshal(text, &config)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		err = fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
	}
	return text, config, err
}

func registerWithDocker(old []byte) ([]byte, string, error) {
	text, config, err := parseDocker(old)
	if err != nil {
		return nil, "", err
	}
	if runtime, taken := config.Runtimes[handler]; runtime.Type == runtimeType {
		return old, "", nil
	} else if taken {
		return nil, "", fmt.Errorf("another runtime is named %s already; rename it", handler)
	}
	if text, err = sjson.SetBytes(text, "runtimes."+handler+".runtimeType", runtimeType); err != nil {
		return nil, "", err
	}
	return indentLike(old, text)
}

func removeFromDocker(old []byte) ([]byte, string, error) {
	text, config, err := parseDocker(old)
	switch {
	case err != nil:
		return nil, "", err
	case config.Runtimes[handler].Type != runtimeType:
		return old, "", nil
	case config.DefaultRuntime == handler:
		return nil, "", errors.New("agentbox is the default-runtime; choose another first")
	}
	path := "runtimes"
	if len(config.Runtimes) > 1 {
		path += "." + handler
	}
	if text, err = sjson.DeleteBytes(text, path); err != nil {
		return nil, "", err
	}
	return indentLike(old, text)
}

var firstIndent = regexp.MustCompile(`(?m)^[ \t]+`)

// indentLike lays text out in the manner of the old file. Keys keep their order.
func indentLike(old, text []byte) ([]byte, string, error) {
	var out bytes.Buffer
	err := json.Indent(&out, text, "", cmp.Or(string(firstIndent.Find(old)), "  "))
	return append(out.Bytes(), '\n'), "", err
}
