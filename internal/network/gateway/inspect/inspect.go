// Package inspect reads the bodies of the requests that a rule must judge, and says what they ask for. It decides
// nothing. Each format is a [Parser], and whatever two servers might read differently is an error.
package inspect

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/agentbox/agentbox/policy"
)

const (
	// MaxBody bounds what a parser reads of a body, both as it is sent and once it is decoded.
	MaxBody = 4 << 20
	// MaxOperations bounds the operations of one request.
	MaxOperations = 1000
	// MaxHeld bounds the bytes that all of a gateway's requests hold at once.
	MaxHeld = 64 << 20
	// maxName bounds the name of an operation.
	maxName = 1024
)

// Parser reads the body of one request.
type Parser interface {
	// Parse reads as much of the decoded body as it needs, and returns what that asks for.
	Parse(r *http.Request, body io.Reader) ([]policy.Operation, error)
	// Refusal returns an answer that the client will show to its user, or nil for a plain 403. why gives the
	// reason for each operation. It may follow a Parse that failed.
	Refusal(r *http.Request, why func(policy.Operation) string) *Answer
}

// Answer is a response that the gateway gives in the server's place.
type Answer struct {
	Status      int
	ContentType string
	Body        []byte
	// AfterBody says that the client reads no answer until it has sent all of its request.
	AfterBody bool
}

// New returns a parser for one body of the given format.
func New(format policy.Body) Parser {
	switch format {
	case policy.BodyPush:
		return new(Push)
	case policy.BodyGraphQL:
		return graphQL{}
	case policy.BodyGitLab:
		return gitLab{}
	case policy.BodyMCP:
		return new(MCP)
	}
	panic("inspect: no parser for " + format)
}

// Read parses the body of r, and replaces it with one that has the same bytes. Only what the parser read is kept
// in memory, at the expense of held, and the rest streams.
func Read(r *http.Request, p Parser, held *Account) ([]policy.Operation, error) {
	var kept bytes.Buffer
	rest := r.Body
	defer func() { r.Body = replay{io.MultiReader(&kept, rest), rest} }()

	// A header that Connection names is not forwarded, and the server would then read the body in another way.
	if strings.Contains(strings.ToLower(strings.Join(r.Header.Values("Connection"), ",")), "content-") {
		return nil, errors.New("its Connection header names one that describes it")
	}
	body, err := decode(r.Header, io.TeeReader(held.limit(rest, MaxBody), &kept))
	if err != nil {
		return nil, err
	}
	ops, err := p.Parse(r, held.limit(body, MaxBody))
	if err != nil {
		return nil, err
	}
	if len(ops) > MaxOperations {
		return nil, errTooMany
	}
	for _, op := range ops {
		if len(op.Name) > maxName {
			return nil, fmt.Errorf("a name in it is longer than the limit of %d bytes", maxName)
		}
	}
	return ops, nil
}

var errTooMany = fmt.Errorf("it asks for more than the limit of %d operations", MaxOperations)

type replay struct {
	io.Reader
	io.Closer
}

// decode undoes the content encoding that header names.
func decode(header http.Header, body io.Reader) (io.Reader, error) {
	switch encoding := strings.ToLower(strings.Join(header.Values("Content-Encoding"), ",")); encoding {
	case "", "identity":
		return body, nil
	case "gzip", "x-gzip":
		decoded, err := gzip.NewReader(body)
		if err != nil {
			return nil, fmt.Errorf("it is not valid gzip: %w", err)
		}
		return decoded, nil
	}
	return nil, errors.New("its Content-Encoding is unknown; send it as it is, or as gzip")
}

// Budget counts the bytes that a gateway holds for its parsers. The zero value is ready for use.
type Budget struct{ held atomic.Int64 }

// Open returns an account for one request, which the caller must close.
func (b *Budget) Open() *Account { return &Account{budget: b} }

// Account is one request's share of a [Budget].
type Account struct {
	budget *Budget
	held   atomic.Int64
}

// Close gives back all that the account holds. The account may be used again.
func (a *Account) Close() { a.budget.held.Add(-a.held.Swap(0)) }

var errBusy = fmt.Errorf("the sandbox has reached its limit of %d MiB of bodies that are being read", MaxHeld>>20)

func (a *Account) take(n int) error {
	a.held.Add(int64(n))
	if a.budget.held.Add(int64(n)) > MaxHeld {
		return errBusy
	}
	return nil
}

// limit returns a reader that charges the account, and fails after more than most bytes.
func (a *Account) limit(r io.Reader, most int) io.Reader {
	return &limited{r: r, account: a, most: most}
}

type limited struct {
	r          io.Reader
	account    *Account
	read, most int
	err        error // which lasts, since io.ReadFull drops one that comes with the last bytes
}

func (l *limited) Read(b []byte) (n int, err error) {
	if l.err != nil {
		return 0, l.err
	}
	n, err = l.r.Read(b)
	l.read += n
	if l.err = l.account.take(n); l.read > l.most {
		l.err = tooLarge(l.most)
	}
	if l.err != nil {
		return n, l.err
	}
	return n, err
}

func tooLarge(most int) error { return fmt.Errorf("it is larger than the limit of %d MiB", most>>20) }
