package e2b

import (
	"bytes"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/internal/e2b/envd"
	"github.com/agentbox/agentbox/internal/fleet"
)

const testKey = Key("e2b_0123456789abcdef")

// answer is that of a service with no sandboxes.
func answer(method, target, body string, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	for pair := range slices.Chunk(headers, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	newServer(&fleet.Fleet{}, testKey).ServeHTTP(w, r)
	return w
}

func TestNoCallIsLetInWithoutItsOwnCredential(t *testing.T) {
	const own, other = "apiaaaaaaaaaaaaaaaaa", "apibbbbbbbbbbbbbbbbb"
	inOwn := []string{envd.SandboxHeader, own}
	atPort := append([]string{envd.PortHeader, "8000"}, inOwn...)
	calls := map[string]struct {
		target  string
		headers []string
		// opener is the header and the token that open it, besides the key.
		header, token string
	}{
		"list":           {"/v2/sandboxes", nil, "", ""},
		"an unknown one": {"/health", nil, "", ""},
		"files":          {"/files?path=/f", inOwn, envd.TokenHeader, testKey.token(forSandbox, own)},
		"commands":       {envd.List, inOwn, envd.TokenHeader, testKey.token(forSandbox, own)},
		"REST in a box":  {"/v2/sandboxes", inOwn, envd.TokenHeader, testKey.token(forSandbox, own)},
		"a port":         {"/", atPort, envd.TrafficTokenHeader, testKey.token(forPorts, own)},
		"a port by name": {"http://8000-" + own + ".localhost/", nil, envd.TrafficTokenHeader, testKey.token(forPorts, own)},
		"a volume":       {volumePrefix + own + "/unknown", nil, "Authorization", testKey.token(forVolume, own)},
	}
	tokens := []string{"", "x", string(testKey)[1:], Key("another key").token(forSandbox, own)}
	for _, purpose := range []string{forSandbox, forPorts, forVolume} {
		tokens = append(tokens, testKey.token(purpose, own), testKey.token(purpose, other), testKey.token(purpose, ""))
	}
	for name, c := range calls {
		if w := answer("GET", c.target, "", append([]string{envd.KeyHeader, string(testKey)}, c.headers...)...); w.Code == http.StatusUnauthorized {
			t.Errorf("%s: the key is refused", name)
		}
		for _, header := range []string{envd.KeyHeader, envd.TokenHeader, envd.TrafficTokenHeader, "Authorization"} {
			for _, token := range tokens {
				w := answer("GET", c.target, "", append([]string{header, token}, c.headers...)...)
				if opens := header == c.header && token == c.token; opens == (w.Code == http.StatusUnauthorized) {
					t.Errorf("%s: with %q in %s, the status is %d", name, token, header, w.Code)
				}
			}
		}
	}
	if w := answer("GET", "/files?path=/f&signature=v1_", ""); w.Code != http.StatusUnauthorized {
		t.Errorf("an empty signature gave %d", w.Code)
	}
}

func TestBadCallsAreRefusedWithTheCause(t *testing.T) {
	for _, c := range []struct {
		method, target, body string
		status               int
		cause                string
	}{
		{"POST", "/v2/sandboxes", `{"mounts": ["/"]}`, 400, "mounts"},
		{"POST", "/v2/sandboxes", `{"network": {"denyIn": []}}`, 400, "denyIn"},
		{"POST", "/v2/sandboxes", `{"timeout": 1e12}`, 400, "timeout"},
		{"POST", "/v2/sandboxes", `{} {}`, 400, "more follows"},
		{"POST", "/v2/sandboxes", `{"templateID": "`, 400, "EOF"},
		{"POST", "/v2/sandboxes", `{"templateID": "` + strings.Repeat("x", maxJSON), 413, "1 MiB"},
		{"POST", "/v2/sandboxes", `{"iam": {}}`, 501, "iam"},
		{"POST", "/v3/templates", `{}`, 501, "building"},
		{"POST", "/sandboxes/x/timeout", `{}`, 400, "needs a timeout"},
		{"POST", "/sandboxes/x/fork", `{"count": 21}`, 400, "1 to 20"},
		{"DELETE", "/sandboxes/x", ``, 404, "no sandbox"},
		{"GET", "/v2/sandboxes?state=gone", ``, 400, "running or paused"},
		{"GET", "/v2/sandboxes?limit=0", ``, 400, "limit"},
		{"GET", "/v2/sandboxes?nextToken=x", ``, 400, "nextToken"},
	} {
		if w := answer(c.method, c.target, c.body, envd.KeyHeader, string(testKey)); w.Code != c.status || !strings.Contains(w.Body.String(), c.cause) {
			t.Errorf("%s %s %.50s gave %d %s", c.method, c.target, c.body, w.Code, w.Body)
		}
	}
}

func TestAPageFollowsItsTokenWhenItemsComeAndGo(t *testing.T) {
	at := func(id string) position { return position{int64(id[0]), id} }
	first, token, _ := page(url.Values{"limit": {"2"}}, []string{"a", "c1", "c2", "d"}, at)
	second, last, _ := page(url.Values{"limit": {"2"}, "nextToken": {token}}, []string{"a", "c1", "e"}, at)
	if got := slices.Concat(first, second); !slices.Equal(got, []string{"d", "c2", "c1", "a"}) || last != "" {
		t.Errorf("the pages are %q, and then %q", got, last)
	}
}

func TestKeyFiles(t *testing.T) {
	path := t.TempDir() + "/new/key"
	made, isNew, err := LoadKey(path)
	if again, _, _ := LoadKey(path); err != nil || !isNew || again != made {
		t.Fatalf("a new key is %q, %v, and then %q", made, err, again)
	}
	for content, cause := range map[string]string{"\uFEFF " + string(testKey) + "\r\n": "", "": "16 to", "short": "16 to", string(testKey) + "\nsecond": "one word"} {
		_ = os.WriteFile(path, []byte(content), 0o600)
		if key, _, err := LoadKey(path); cause == "" && key != testKey || cause != "" && (err == nil || !strings.Contains(err.Error(), cause)) {
			t.Errorf("%q gave %q, %v", content, key, err)
		}
	}
	_ = os.Chmod(path, 0o644)
	if _, _, err := LoadKey(path); err == nil || !strings.Contains(err.Error(), "chmod") {
		t.Errorf("a key that anyone can read gave %v", err)
	}
}

func FuzzAFormThatIsCutShortIsNoSuccess(f *testing.F) {
	for cut := range 200 {
		f.Add([]byte("content"), uint16(cut))
	}
	f.Fuzz(func(t *testing.T, content []byte, cut uint16) {
		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		part, _ := form.CreateFormFile("file", "dir/name")
		_, _ = part.Write(content)
		form.Close()
		var got []byte
		err := eachFile(io.LimitReader(&body, int64(max(body.Len()-int(cut), 0))), form.FormDataContentType(), "", func(name string, r io.Reader) (err error) {
			if got, err = io.ReadAll(r); name != "dir/name" && err == nil {
				t.Errorf("the name is %q", name)
			}
			return err
		})
		if err == nil && !bytes.Equal(got, content) || cut == 0 && err != nil {
			t.Errorf("%q became %q, %v", content, got, err)
		}
	})
}

func FuzzQueries(f *testing.F) {
	f.Add("metadata=a%3D%2525&state=running,paused&startedAfter=2030-01-01T00:00:00Z&order=asc&limit=3&nextToken=5_a")
	f.Fuzz(func(t *testing.T, query string) {
		r, w := httptest.NewRequest("GET", "/v2/sandboxes", nil), httptest.NewRecorder()
		r.URL.RawQuery = query
		if handler(newServer(&fleet.Fleet{}, testKey).list).ServeHTTP(w, r); w.Code != 200 && w.Code != 400 {
			t.Errorf("the status is %d", w.Code)
		}
	})
}
