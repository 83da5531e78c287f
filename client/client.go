// Package client starts sandboxes and runs commands in them, through the API of "agentbox serve --listen".
//
// A sandbox reaches only what its template's profile, or [Options.Allow], allows. What comes out of one is not to be
// trusted: escape it before it goes to a terminal or a page.
//
// All that this package exports keeps working in later releases.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/e2b/envd"
)

const maxAnswer = 1 << 20

// ErrFull matches the error of a host that has no room for another sandbox. Try again when one has ended.
var ErrFull = errors.New("the host is full")

// Client calls one service. It is safe for concurrent use.
type Client struct {
	// URL is the service's, as in "http://127.0.0.1:8787".
	URL string
	// Key is the content of its key file.
	Key string
	// HTTP defaults to [http.DefaultClient]. Give it no Timeout, which would cut long commands short.
	HTTP *http.Client
}

// Options describe a sandbox. The zero value is the default of each.
type Options struct {
	// Template is one from the host's configuration, or the name of a [Sandbox.Snapshot]. The default is "base".
	Template string
	// Timeout is when the sandbox is killed, if nothing has done that by then. The default is five minutes.
	Timeout time.Duration
	// Env is for every command.
	Env map[string]string
	// Allow has more destinations than the template's profile allows, such as "example.com" or "@npm".
	Allow []string
}

// Create starts a sandbox.
func (c *Client) Create(ctx context.Context, o Options) (*Sandbox, error) {
	if o.Timeout < 0 {
		return nil, errors.New("agentbox: the time-out is negative")
	}
	var created struct{ SandboxID string }
	err := c.call(ctx, http.MethodPost, "/v2/sandboxes", map[string]any{
		"templateID": o.Template, "timeout": int64(math.Ceil(o.Timeout.Seconds())), "envVars": o.Env, "network": map[string]any{"allowOut": o.Allow},
	}, &created)
	if err != nil {
		return nil, err
	}
	return &Sandbox{c, created.SandboxID}, nil
}

// Connect returns a sandbox that exists, resumes it if it is paused, and gives it at least five more minutes. If there
// is none, the error matches [fs.ErrNotExist].
func (c *Client) Connect(ctx context.Context, id string) (*Sandbox, error) {
	if err := c.call(ctx, http.MethodPost, "/v2/sandboxes/"+url.PathEscape(id)+"/connect", nil, nil); err != nil {
		return nil, err
	}
	return &Sandbox{c, id}, nil
}

// call makes a REST call. in and out may be nil.
func (c *Client) call(ctx context.Context, method, path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	answer, err := transport{c, ""}.send(ctx, method, path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer answer.Close()
	if body, err = io.ReadAll(io.LimitReader(answer, maxAnswer)); err != nil || out == nil {
		return err
	}
	return json.Unmarshal(body, out)
}

// transport sends requests with the key, and for a sandbox if it names one.
type transport struct {
	*Client
	sandbox string
}

func (t transport) url(path string) string {
	return strings.TrimRight(strings.TrimSpace(t.URL), "/") + path
}

func (t transport) Do(r *http.Request) (*http.Response, error) {
	if r.URL.Host == "" {
		return nil, fmt.Errorf("agentbox: Client.URL is %q, and not like http://127.0.0.1:8787", t.URL)
	}
	r.Header.Set(envd.KeyHeader, strings.TrimSpace(t.Key))
	if t.sandbox != "" {
		r.Header.Set(envd.SandboxHeader, t.sandbox)
	}
	client := *http.DefaultClient
	if t.HTTP != nil {
		client = *t.HTTP
	}
	// The key would go along.
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return client.Do(r)
}

// send returns the body of a success.
func (t transport) send(ctx context.Context, method, path string, body io.Reader) (io.ReadCloser, error) {
	r, err := http.NewRequestWithContext(ctx, method, t.url(path), body)
	if err != nil {
		return nil, err
	}
	answer, err := t.Do(r)
	if err != nil {
		return nil, err
	} else if answer.StatusCode/100 == 2 {
		return answer.Body, nil
	}
	defer answer.Body.Close()
	failure := &statusError{status: answer.StatusCode, Message: answer.Status}
	_ = json.NewDecoder(io.LimitReader(answer.Body, maxAnswer)).Decode(failure) // Then the status says it all.
	return nil, failure
}

type statusError struct {
	status  int
	Message string
}

func (e *statusError) Error() string { return "agentbox: " + e.Message }

func (e *statusError) Unwrap() error {
	return map[int]error{
		http.StatusNotFound: fs.ErrNotExist, http.StatusTooManyRequests: ErrFull,
		http.StatusUnauthorized: fs.ErrPermission, http.StatusForbidden: fs.ErrPermission,
	}[e.status]
}
