package inspect

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/policy"
)

const (
	maxPacket = 65520
	// maxBand is what one packet of a side band carries, on the smaller of git's two sizes.
	maxBand = 995
	// maxReason keeps a ref's line of the report within a packet.
	maxReason = 4096

	typePushResult = "application/x-git-receive-pack-result"
)

var (
	commandSyntax = lazyregexp.New(`^([0-9a-fA-F]{40}|[0-9a-fA-F]{64}) ([0-9a-fA-F]{40}|[0-9a-fA-F]{64}) ([^\x00\n]+)$`)
	shallowSyntax = lazyregexp.New(`^shallow ([0-9a-f]{40}|[0-9a-f]{64})$`)
	// harmlessOption matches the push options that move no ref. Others do, such as GitLab's for merging.
	harmlessOption = lazyregexp.New(`^(ci\.skip|merge_request\.(create|draft|(target|title|label)=[^\x00\r\n]*))$`)
)

// Push reads the commands at the start of a request to git's receive-pack, and none of the pack.
type Push struct {
	ops          []policy.Operation
	capabilities string
}

// Parse implements [Parser]. A request with no commands, by which git finds out whether it needs a password before
// it sends a large pack, has no operations.
func (p *Push) Parse(_ *http.Request, body io.Reader) ([]policy.Operation, error) {
	signed := false
	err := readPackets(body, func(line string) error {
		line, capabilities, hasCapabilities := strings.Cut(line, "\x00")
		if hasCapabilities && (p.ops != nil || signed) {
			return errors.New("only its first command may name capabilities")
		}
		command := commandSyntax.FindStringSubmatch(line)
		switch {
		case command != nil && len(command[1]) == len(command[2]):
			if len(p.ops) == MaxOperations {
				return errTooMany
			}
			p.ops = append(p.ops, policy.Operation{Kind: policy.OpPush, Old: strings.ToLower(command[1]), New: strings.ToLower(command[2]), Name: command[3]})
		case line == "push-cert":
			signed = true // It is read on only so that each ref can be told why.
		case !signed && (hasCapabilities || !shallowSyntax.MatchString(line)):
			return errors.New("it has a line that is not a command of git's")
		}
		p.capabilities += capabilities
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case signed:
		return nil, errors.New("servers differ on which commands of a signed push count; push without --signed")
	case p.ops == nil:
		if _, err := io.ReadFull(body, make([]byte, 1)); !errors.Is(err, io.EOF) {
			return nil, cmp.Or(err, errors.New("it has data but no commands"))
		}
	case strings.Contains(p.capabilities, "push-options"):
		err = readPackets(body, func(option string) error {
			if !harmlessOption.MatchString(option) {
				return errors.New("it has a push option that could make the server merge or change more than these refs")
			}
			return nil
		})
	}
	return p.ops, err
}

// readPackets calls each for the lines before the next flush packet.
func readPackets(r io.Reader, each func(line string) error) error {
	read := func(n uint64) ([]byte, error) {
		b := make([]byte, n)
		_, err := io.ReadFull(r, b)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = errors.New("it ends within its commands")
		}
		return b, err
	}
	for {
		head, err := read(4)
		if err != nil {
			return err
		}
		size, err := strconv.ParseUint(string(head), 16, 16)
		switch {
		case err == nil && size == 0:
			return nil
		case err != nil || size <= 4 || size > maxPacket:
			return errors.New("it is not in git's packet format")
		}
		line, err := read(size - 4)
		if err != nil {
			return err
		}
		if err := each(strings.TrimSuffix(string(line), "\n")); err != nil {
			return err
		}
	}
}

// Refusal implements [Parser]. It is the report of a server that has rejected every ref.
func (p *Push) Refusal(_ *http.Request, why func(policy.Operation) string) *Answer {
	has := func(names ...string) bool {
		return slices.ContainsFunc(strings.Fields(p.capabilities), func(name string) bool { return slices.Contains(names, name) })
	}
	if p.ops == nil || !has("report-status", "report-status-v2") {
		return nil
	}
	report := appendPacket(nil, []byte("unpack ok\n"))
	for _, op := range p.ops {
		reason := why(op)
		report = appendPacket(report, fmt.Appendf(nil, "ng %s %s\n", op.Name[:min(len(op.Name), 2*maxName)], reason[:min(len(reason), maxReason)]))
	}
	report = append(report, "0000"...)
	if has("side-band", "side-band-64k") {
		var banded []byte
		for chunk := range slices.Chunk(report, maxBand) {
			banded = appendPacket(banded, bytes.Join([][]byte{{1}, chunk}, nil))
		}
		report = slices.Concat(banded, []byte("0000"))
	}
	return &Answer{Status: http.StatusOK, ContentType: typePushResult, Body: report, AfterBody: true}
}

// NothingPushed is a server's answer to a push with no commands.
func NothingPushed() *Answer { return &Answer{Status: http.StatusOK, ContentType: typePushResult} }

func appendPacket(b, data []byte) []byte { return append(fmt.Appendf(b, "%04x", len(data)+4), data...) }
