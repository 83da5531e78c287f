package e2b

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/util/atomicfile"
)

// What a token is for.
const (
	forSandbox = "sandbox"
	forPorts   = "ports"
	forVolume  = "volume"
)

var keySyntax = regexp.MustCompile(`^[!-~]{16,512}$`)

// Key opens every call. Tokens are derived from it, so none is stored, and a new key ends them all.
type Key string

// LoadKey reads the key in a file, or makes the file.
func LoadKey(path string) (key Key, made bool, err error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		random := make([]byte, 20)
		rand.Read(random)
		key = Key("e2b_" + hex.EncodeToString(random)) // Some releases of the SDK insist on this form.
		if err = os.MkdirAll(filepath.Dir(path), 0o755); err == nil {
			err = atomicfile.Write(path, []byte(key+"\n"), 0o600)
		}
		return key, err == nil, err
	} else if err != nil {
		return "", false, fmt.Errorf("read the API's key: %w", err)
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, 4096))
	if err != nil {
		return "", false, fmt.Errorf("read the API's key: %w", err)
	}
	if info, err := f.Stat(); err != nil || info.Mode().Perm()&0o006 != 0 {
		return "", false, fmt.Errorf("any user can read or change the API's key; run chmod o-rw %s", path)
	}
	text := strings.TrimSpace(strings.TrimPrefix(string(data), "\uFEFF"))
	if !keySyntax.MatchString(text) {
		return "", false, fmt.Errorf("%s must have only the key: one word of 16 to 512 ASCII characters; remove the file to have one made", path)
	}
	return Key(text), false, nil
}

// same takes as long whatever the texts are.
func same(a, b string) bool {
	x, y := sha256.Sum256([]byte(a)), sha256.Sum256([]byte(b))
	return subtle.ConstantTimeCompare(x[:], y[:]) == 1
}

func (k Key) is(text string) bool { return text != "" && same(string(k), text) }

func (k Key) token(purpose, id string) string {
	mac := hmac.New(sha256.New, []byte(k))
	mac.Write([]byte(purpose + ":" + id))
	return hex.EncodeToString(mac.Sum(nil))
}

func (k Key) isToken(text, purpose, id string) bool { return same(k.token(purpose, id), text) }

// signedFor returns the sandbox with whose token a URL of the SDK's downloadUrl or uploadUrl was signed. The URL
// does not name it.
func (s *server) signedFor(r *http.Request) (id string, err error) {
	query := r.URL.Query()
	operation := map[string]string{http.MethodGet: "read", http.MethodPost: "write"}[r.Method]
	expiry := ""
	if query.Has("signature_expiration") {
		at, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil || time.Now().Unix() > at {
			return "", statusError{http.StatusUnauthorized, "the URL has expired"}
		}
		expiry = fmt.Sprint(":", at)
	}
	// With a colon in the user's name, one signature would fit two paths.
	if operation == "" || strings.Contains(query.Get("username"), ":") {
		return "", errNoToken
	}
	for _, sandbox := range s.fleet.List() {
		sum := sha256.Sum256([]byte(query.Get("path") + ":" + operation + ":" + query.Get("username") + ":" + s.key.token(forSandbox, sandbox.ID) + expiry))
		if same("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]), query.Get("signature")) {
			return sandbox.ID, nil
		}
	}
	return "", errNoToken
}
