package inspect

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// MaxList bounds a response, or one event of a stream, in which a list of tools is looked for.
const MaxList = 16 << 20

// HideTools returns a transport for the request that m has read, which takes the tools that are not allowed out of
// any list in the response. It returns next itself if no list can come.
func (m *MCP) HideTools(r *http.Request, next http.RoundTripper, allowed func(tool string) bool, held *Account) http.RoundTripper {
	// A list comes on a GET's stream under the older transport, or when a stream is resumed.
	if !m.lists && r.Method != http.MethodGet {
		return next
	}
	return &toolFilter{next, allowed, held, m.lists}
}

type toolFilter struct {
	next    http.RoundTripper
	allowed func(tool string) bool
	held    *Account
	lists   bool
}

func (f *toolFilter) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Accept-Encoding", "identity")
	response, err := f.next.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	if err := f.filter(response); err != nil {
		_ = response.Body.Close()
		return nil, fmt.Errorf("the server's list of tools cannot be read: %w", err)
	}
	return response, nil
}

func (f *toolFilter) filter(response *http.Response) error {
	kind, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type"))
	if response.StatusCode != http.StatusOK || kind != typeEvents && (kind != typeJSON || !f.lists) {
		return nil
	}
	body, err := decode(response.Header, response.Body)
	if err != nil {
		return err
	}
	response.Header.Del("Content-Encoding")
	if kind == typeEvents {
		response.Header.Del("Content-Length")
		response.Body, response.ContentLength = replay{&eventFilter{toolFilter: f, in: bufio.NewReader(body)}, response.Body}, -1
		return nil
	}
	data, err := io.ReadAll(f.held.limit(body, MaxList))
	if err != nil {
		return err
	}
	data, _ = hideTools(data, f.allowed)
	response.Header.Set("Content-Length", strconv.Itoa(len(data)))
	response.Body, response.ContentLength = replay{bytes.NewReader(data), response.Body}, int64(len(data))
	return nil
}

// hideTools returns a message or a batch without the tools that are not allowed, and whether it had any. All else
// keeps its bytes.
func hideTools(data []byte, allowed func(string) bool) (_ []byte, changed bool) {
	// Unlike gjson, encoding/json bounds how deeply it recurses.
	if !bytes.Contains(data, []byte(`"tools"`)) || !json.Valid(data) {
		return data, false
	}
	hide := func(message gjson.Result) (string, bool) {
		tools := message.Get("result.tools")
		if !tools.IsArray() {
			return message.Raw, true
		}
		list := mapArray(tools, func(tool gjson.Result) (string, bool) {
			name, ok := text(tool.Get("name"))
			ok = ok && allowed(name)
			changed = changed || !ok
			return tool.Raw, ok
		})
		filtered, err := sjson.SetRaw(message.Raw, "result.tools", list)
		return filtered, err == nil
	}
	var filtered string
	if root := gjson.ParseBytes(data); root.IsArray() {
		filtered = mapArray(root, hide)
	} else {
		filtered, _ = hide(root)
	}
	if !changed {
		return data, false
	}
	return []byte(filtered), true
}

// mapArray returns an array of what each makes of the elements that it keeps.
func mapArray(array gjson.Result, each func(gjson.Result) (raw string, keep bool)) string {
	var b strings.Builder
	array.ForEach(func(_, element gjson.Result) bool {
		if raw, keep := each(element); keep {
			b.WriteString("," + raw)
		}
		return true
	})
	return "[" + strings.TrimPrefix(b.String(), ",") + "]"
}

// eventFilter passes on a stream of server-sent events, each as soon as it is whole.
type eventFilter struct {
	*toolFilter
	in      *bufio.Reader
	out     []byte
	err     error
	afterCR bool
}

func (e *eventFilter) Read(b []byte) (int, error) {
	for len(e.out) == 0 && e.err == nil {
		e.held.Close()
		e.out, e.err = e.nextEvent()
	}
	if len(e.out) == 0 {
		return 0, e.err
	}
	n := copy(b, e.out)
	e.out = e.out[n:]
	return n, nil
}

// nextEvent returns an event with LF for its line ends, or a comment between events, which keeps a stream alive.
func (e *eventFilter) nextEvent() ([]byte, error) {
	var event []byte
	for start := 0; ; {
		c, err := e.in.ReadByte()
		if errors.Is(err, io.EOF) {
			return e.filterEvent(event), io.EOF
		} else if err != nil {
			return nil, err
		}
		wasCR := e.afterCR
		if e.afterCR = c == '\r'; c == '\n' && wasCR {
			continue
		} else if c == '\r' {
			c = '\n'
		}
		const step = 4 << 10
		if event = append(event, c); len(event)%step == 0 {
			if len(event) > MaxList {
				return nil, tooLarge(MaxList)
			}
			if err := e.held.take(step); err != nil {
				return nil, err
			}
		}
		if c == '\n' {
			if start == len(event)-1 || event[0] == ':' {
				return e.filterEvent(event), nil
			}
			start = len(event)
		}
	}
}

func (e *eventFilter) filterEvent(event []byte) []byte {
	var data, others []byte
	for line := range bytes.Lines(bytes.TrimPrefix(event, []byte("\ufeff"))) {
		if value, ok := bytes.CutPrefix(line, []byte("data:")); ok {
			data = append(data, value...)
		} else if len(line) > 1 {
			others = append(others, line...)
		}
	}
	data, changed := hideTools(data, e.allowed)
	if !changed {
		return event
	}
	// Valid JSON has a line end only where a space will do.
	return fmt.Appendf(others, "data: %s\n\n", bytes.ReplaceAll(bytes.TrimSpace(data), []byte("\n"), []byte(" ")))
}
