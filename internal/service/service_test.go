package service

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"
)

func TestArgumentsNeedNotBeUTF8(t *testing.T) {
	args := []string{"discard", "box", "caf\xe9", ""}
	data, err := json.Marshal(request{Args: convert[[]byte](args)})
	if err != nil {
		t.Fatal(err)
	}
	if r, _, err := readRequest(bytes.NewReader(data)); err != nil || !slices.Equal(convert[string](r.Args), args) {
		t.Errorf("got %q, %v", r.Args, err)
	}
}

func TestARequestIsBounded(t *testing.T) {
	endless := io.MultiReader(strings.NewReader(`{"args": ["`), strings.NewReader(strings.Repeat("A", 2*maxRequest)))
	if _, _, err := readRequest(endless); err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Error(err)
	}
}

func FuzzRequest(f *testing.F) {
	f.Add([]byte(`{"args": ["cHM="], "env": ["VFo9RXVyb3BlL09zbG8=", "TEFORz0vdG1w", "VFo9Li4veA=="]} 15`))
	f.Fuzz(func(t *testing.T, data []byte) {
		r, _, _ := readRequest(bytes.NewReader(data))
		for _, entry := range convert[string](r.Env) {
			if forDisplay.MatchString(entry) && (strings.Contains(entry, "=/") || strings.Contains(entry, "./")) {
				t.Errorf("%q would reach root's command", entry)
			}
		}
	})
}
