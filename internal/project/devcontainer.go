package project

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/tailscale/hujson"
)

// devcontainerFiles are the places that the specification gives, in its order.
var devcontainerFiles = []string{".devcontainer/devcontainer.json", ".devcontainer.json", ".devcontainer/*/devcontainer.json"}

// readDevcontainer takes the image, and nothing else: the other keys run commands and mount directories on the host.
func (c *Config) readDevcontainer(root *os.Root) error {
	var found []string
	for _, pattern := range devcontainerFiles {
		if found, _ = fs.Glob(root.FS(), pattern); len(found) > 0 { // The patterns are valid.
			break
		}
	}
	const fix = "name an image in " + File + " or with --image"
	if len(found) > 1 {
		c.Note = fmt.Sprintf("the project has %d devcontainers, so none is used; %s", len(found), fix)
	}
	if len(found) != 1 {
		return nil
	}
	data, err := readFile(root, found[0])
	if err != nil {
		return err
	}
	switch c.Image, err = parseDevcontainer(data); {
	case err != nil:
		return fmt.Errorf("%s: %w; correct it, or %s", found[0], err, fix)
	case c.Image == "":
		c.Note = fmt.Sprintf("%s has no \"image\", and agentbox builds none; %s", found[0], fix)
	default:
		c.Devcontainer = found[0]
	}
	return nil
}

// parseDevcontainer reads JSON with comments and trailing commas.
func parseDevcontainer(data []byte) (image string, err error) {
	if bytes.IndexByte(data, 0) >= 0 {
		return "", errors.New("the file is not in UTF-8")
	}
	if data, err = hujson.Standardize(append(bytes.Clone(data), '\n')); err != nil { // A comment must end its line.
		return "", err
	}
	var file struct {
		Image string `json:"image"`
	}
	if json.Unmarshal(data, &file) != nil {
		return "", errors.New(`it must be an object, and its "image" a string`)
	}
	return strings.TrimSpace(file.Image), nil
}
