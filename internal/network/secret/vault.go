// Package secret keeps credentials out of the guest.
//
// The guest has a placeholder for each secret. The gateway intercepts its TLS
// connections to the secret's hosts with a [CA] that only this sandbox trusts,
// and a [Vault] swaps the placeholder for the value in the request's headers.
package secret

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/policy"
)

// Vault holds the secrets of one sandbox. It is safe for concurrent use.
type Vault struct {
	entries map[string]*entry // by name; fixed by NewVault
	uploads uploadSessions
}

type entry struct {
	placeholder string
	source      source
}

// NewVault returns a vault for the given secrets, whose placeholders derive from
// hostKey. It fails if a secret's file could not be used now. Commands are not
// run until their secret is needed.
func NewVault(hostKey []byte, secrets []*policy.Secret) (*Vault, error) {
	v := &Vault{entries: map[string]*entry{}}
	for _, s := range secrets {
		e := &entry{placeholder: placeholder(hostKey, s), source: newCommand(s.Command, s.TTL)}
		if s.File != "" {
			e.source = file(s.File)
			if err := CheckFile(s.File); err != nil {
				return nil, fmt.Errorf("secret %s: %w", s.Name, err)
			}
		}
		v.entries[s.Name] = e
	}
	return v, nil
}

// placeholder owes nothing to the secret's value, so it survives rotation and
// gives no means of testing a guess.
func placeholder(hostKey []byte, s *policy.Secret) string {
	mac := hmac.New(sha256.New, hostKey)
	mac.Write([]byte(s.Name))
	return s.Prefix + "agentbox" + hex.EncodeToString(mac.Sum(nil)[:14])
}

// Placeholder returns what the guest holds in place of one of the vault's secrets.
func (v *Vault) Placeholder(s *policy.Secret) string { return v.entries[s.Name].placeholder }

// Swap replaces, in each secret's own headers, its placeholder by its current
// value, and returns the secrets that it used. On error, header must not be sent.
// No error holds a value.
func (v *Vault) Swap(ctx context.Context, header http.Header, secrets []*policy.Secret) (used []*policy.Secret, err error) {
	for _, s := range secrets {
		e := v.entries[s.Name]
		if e == nil {
			return nil, fmt.Errorf("secret %s: the sandbox did not start with it", s.Name)
		}
		for _, name := range s.Headers {
			for i, text := range header[name] {
				plain, encode := decodeBasic(text)
				if !strings.Contains(plain, e.placeholder) {
					continue
				}
				value, err := e.source.value(ctx)
				if err != nil {
					return nil, fmt.Errorf("secret %s: %w", s.Name, err)
				}
				// Once only, or a header full of placeholders would grow without bound.
				header[name][i], used = encode(strings.Replace(plain, e.placeholder, value, 1)), append(used, s)
				break
			}
		}
	}
	return slices.Compact(used), nil
}

// decodeBasic returns the user and password of Basic credentials, or else text
// itself, and the function that undoes that.
func decodeBasic(text string) (plain string, encode func(string) string) {
	if scheme, credentials, ok := strings.Cut(text, " "); ok && strings.EqualFold(scheme, "Basic") {
		if decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(credentials)); err == nil {
			return string(decoded), func(s string) string { return scheme + " " + base64.StdEncoding.EncodeToString([]byte(s)) }
		}
	}
	return text, func(s string) string { return s }
}
