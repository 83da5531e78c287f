package audit

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
)

// Reader reads a log that may still be growing.
type Reader struct {
	in *bufio.Reader
	// partial is a last line that has no end yet.
	partial []byte
	err     error
}

// NewReader returns a reader of the log in r.
func NewReader(r io.Reader) *Reader { return &Reader{in: bufio.NewReader(r)} }

// Records yields the records up to the present end of the log; a later call goes on from there.
// Their text is safe to print. A line that a crash cut short is skipped.
func (r *Reader) Records() iter.Seq[Record] {
	return func(yield func(Record) bool) {
		for r.err == nil {
			rest, err := r.in.ReadBytes('\n')
			r.partial = append(r.partial, rest...)
			if err != nil {
				if !errors.Is(err, io.EOF) {
					r.err = err
				}
				return
			}
			var record Record
			err = json.Unmarshal(r.partial, &record)
			r.partial = r.partial[:0]
			if record.Version > Version {
				r.err = fmt.Errorf("the log has a record of version %d, and this release of agentbox reads only %d; upgrade it", record.Version, Version)
			} else if err == nil && record.Version == Version && !yield(record.printable()) {
				return
			}
		}
	}
}

// Err returns what stopped the reading, if that was not the end of the log.
func (r *Reader) Err() error { return r.err }
