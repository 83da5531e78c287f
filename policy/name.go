package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// Name is a valid host name in canonical form: lower-case ASCII with no
// trailing dot. The zero value means no name.
type Name struct{ s string }

var localhost = Name{"localhost"}

// unicodeNames maps names as browsers do, but lets underscores through:
// Compose services and SRV records have them.
var unicodeNames = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// ParseName returns the canonical form of a host name. Letter case, a trailing
// dot and Unicode spellings make no difference to the result.
func ParseName(s string) (Name, error) {
	if strings.ContainsFunc(s, func(r rune) bool { return r >= utf8.RuneSelf }) {
		ascii, err := unicodeNames.ToASCII(s)
		if err != nil {
			return Name{}, fmt.Errorf("not a valid international name: %w", err)
		}
		s = ascii
	}
	s = strings.ToLower(strings.TrimSuffix(s, "."))
	switch {
	case s == "":
		return Name{}, errors.New("the host is missing")
	case len(s) > 253:
		return Name{}, errors.New("a name has at most 253 characters")
	}
	var label string
	for label = range strings.SplitSeq(s, ".") {
		if err := checkLabel(label); err != nil {
			return Name{}, err
		}
	}
	// Many programs read 127.1 and 0x7f000001 as addresses.
	if isNumber(label) {
		return Name{}, errors.New("neither a name nor an address; write an IPv4 address as four decimal numbers up to 255")
	}
	return Name{s}, nil
}

// String returns the name, or "" for the zero value.
func (n Name) String() string { return n.s }

// IsValid reports whether n is not the zero value.
func (n Name) IsValid() bool { return n.s != "" }

// Under reports whether n is below domain, and returns what comes before it:
// "db" for "db.corp.example" under "corp.example".
func (n Name) Under(domain Name) (Name, bool) {
	rest, ok := strings.CutSuffix(n.s, "."+domain.s)
	if !ok {
		return Name{}, false
	}
	short, err := ParseName(rest)
	return short, err == nil
}

func (n Name) isLocalhost() bool {
	return n == localhost || strings.HasSuffix(n.s, ".localhost")
}

func checkLabel(label string) error {
	switch {
	case label == "":
		return errors.New("a name cannot start with a dot or have two in a row")
	case len(label) > 63:
		return errors.New("a name has at most 63 characters between dots")
	case label[0] == '-':
		return errors.New("no part of a name can start with a hyphen")
	}
	for _, c := range label {
		if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '_' {
			return fmt.Errorf("a name cannot contain %q", c)
		}
	}
	return nil
}

func isNumber(label string) bool {
	if hex, ok := strings.CutPrefix(label, "0x"); ok {
		return strings.Trim(hex, "0123456789abcdef") == ""
	}
	return strings.Trim(label, "0123456789") == ""
}

// isInternal reports whether n, and every name under it, is of a kind that the
// public DNS does not have.
func (n Name) isInternal() bool {
	return slices.ContainsFunc([]string{".local", ".internal", ".svc", ".home.arpa"}, func(suffix string) bool {
		return strings.HasSuffix("."+n.s, suffix)
	})
}
