package client

import (
	"errors"
	"flag"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

var examples = flag.Bool("examples", false, "run the examples, against the service that E2B_API_URL and E2B_API_KEY name")

// The examples need VMs, so the integration tests run them.
func TestMain(m *testing.M) {
	if flag.Parse(); !*examples {
		_ = flag.Set("test.skip", "^Example")
	}
	m.Run()
}

func TestRefusalsCanBeToldApart(t *testing.T) {
	for status, want := range map[int]error{http.StatusTooManyRequests: ErrFull, http.StatusNotFound: fs.ErrNotExist, http.StatusUnauthorized: fs.ErrPermission} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, `{"message": "the cause"}`, status) }))
		_, err := (&Client{URL: server.URL + "/\n"}).Create(t.Context(), Options{})
		if !errors.Is(err, want) || !strings.Contains(err.Error(), "the cause") {
			t.Errorf("%d gave %v, want %v", status, err, want)
		}
		server.Close()
	}
	if _, err := (&Client{}).Create(t.Context(), Options{}); err == nil || !strings.Contains(err.Error(), "Client.URL") {
		t.Errorf("no URL gave %v", err)
	}
}

func TestTheKeyFollowsNoRedirect(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") }))
	defer other.Close()
	server := httptest.NewServer(http.RedirectHandler(other.URL, http.StatusTemporaryRedirect))
	defer server.Close()
	if _, err := (&Client{URL: server.URL, Key: "key"}).Create(t.Context(), Options{}); err == nil {
		t.Error("a redirect was taken for a success")
	}
}
