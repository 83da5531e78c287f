// Package report sums up a sandbox's audit log, for people.
package report

import (
	"cmp"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/workspace/protect"
)

// Report is what a sandbox did. Its text is printable, as the records' is.
type Report struct {
	ID string `json:"id"`
	// Boot is that of the last start, with the phase brought up to date.
	audit.Boot
	Began  time.Time `json:"began"`
	Ended  time.Time `json:"last_event"`
	Starts int       `json:"starts"`
	// Status is how the first container ended, if it has since the last start.
	Status *int `json:"exit_status,omitempty"`
	// Denied counts denials, and Undetailed the events that a flood left no room to describe.
	Denied     int64 `json:"denied"`
	Undetailed int64 `json:"undetailed"`

	Commands     []Line `json:"commands"`
	Programs     []Line `json:"guest_processes"`
	Destinations []Line `json:"destinations"`
	Denials      []Line `json:"denials"`
	Secrets      []Line `json:"secrets"`
	// Operations are the pushes, GraphQL mutations and calls of MCP tools that a rule let through.
	Operations []Line `json:"operations,omitempty"`
	Policy     []Line `json:"policy"`
	// Notable are the files that were held, refused or flagged, and Files the others, but for git's own data.
	Notable []Line `json:"notable_files"`
	Files   []Line `json:"files"`
	// Commits are the flagged ones, which the log does not have: the caller adds them.
	Commits []Line `json:"flagged_commits"`
	// Verifications are not in the log either. They are in the order in which they ended.
	Verifications []Verification `json:"verifications"`

	records []audit.Record
}

// Line stands for all events that have the same subject and detail.
type Line struct {
	Subject string    `json:"subject"`
	Detail  string    `json:"detail,omitempty"`
	Fix     string    `json:"fix,omitempty"`
	First   time.Time `json:"first"`
	Count   int64     `json:"count"`
	// Approved says that a live change has since allowed what was denied, so Fix is not needed.
	Approved bool `json:"approved,omitempty"`
	// IgnoredBy is the pattern by which a file is ignored or in a cache.
	IgnoredBy string `json:"ignored_by,omitempty"`

	// rank is how many earlier lines have the same origin.
	rank int
	// last is the latest of its records.
	last *audit.Record
}

// table gathers lines in the order in which they first occur.
type table struct {
	lines   []Line
	index   map[Line]int
	origins map[string]int
}

func (t *table) add(r audit.Record, subject, detail string) {
	line := Line{Subject: subject, Detail: detail, Fix: r.Fix}
	i, ok := t.index[line]
	if !ok {
		i, t.index[line] = len(t.lines), len(t.lines)
		line.First, line.rank = r.Time, t.origins[r.Origin()]
		t.origins[r.Origin()]++
		t.lines = append(t.lines, line)
	}
	t.lines[i].Count += r.Events()
	t.lines[i].last = &r
}

func newTable() *table {
	return &table{lines: []Line{}, index: map[Line]int{}, origins: map[string]int{}}
}

// New sums up records, which are in the order of events.
func New(id, name string, records []audit.Record) *Report {
	rep := &Report{ID: id, Commits: []Line{}, Verifications: []Verification{}, records: records}
	notable, files := newTable(), newTable()
	commands, programs, destinations := newTable(), newTable(), newTable()
	denials, secrets, changes, operations := newTable(), newTable(), newTable(), newTable()
	for _, r := range records {
		rep.note(r)
		switch {
		case r.Denied():
			denials.add(r, request(r), denial(r))
		case r.Operation() != "":
			operations.add(r, r.Operation(), "at "+r.Destination()+strings.TrimSuffix(r.Path, "/git-receive-pack"))
		case r.Kind == audit.KindExec:
			commands.add(r, cmp.Or(r.CommandLine(), "(others)"), "")
		case r.Kind == audit.KindProcess:
			programs.add(r, cmp.Or(r.CommandLine(), "(unknown)"), r.Reason)
		case r.Kind == audit.KindSecret:
			secrets.add(r, r.Secret, "to "+r.Destination()+failure(r))
		case r.Kind == audit.KindFile && (r.Flagged || r.Outcome == audit.Refused || r.Outcome == audit.Failed):
			notable.add(r, fileOf(r), outcomeOf(r))
		case r.Kind == audit.KindFile && !protect.IsGitData(fileOf(r)):
			files.add(r, fileOf(r), outcomeOf(r))
		case r.Kind == audit.KindPolicy:
			changes.lines = append(changes.lines, Line{Subject: r.Describe(), First: r.Time, Count: r.Events()})
		}
		if reached(r) {
			unit := "requests"
			if r.Kind == audit.KindConnect {
				unit = "connections"
			}
			r.Fix = ""
			destinations.add(r, r.Destination(), unit+failure(r))
		}
	}
	rep.Name, rep.Notable, rep.Files = name, notable.lines, files.lines
	rep.Commands, rep.Programs, rep.Destinations = commands.lines, programs.lines, destinations.lines
	rep.Denials, rep.Secrets, rep.Policy = denials.lines, secrets.lines, changes.lines
	rep.Operations = operations.lines
	slices.SortStableFunc(rep.Destinations, func(a, b Line) int { return cmp.Compare(a.Subject, b.Subject) })
	return rep
}

func (rep *Report) note(r audit.Record) {
	rep.Ended = r.Time
	if rep.Began.IsZero() {
		rep.Began = r.Time
	}
	switch {
	case r.Folded:
		rep.Undetailed += r.Events()
	case r.Kind == audit.KindStart:
		rep.Boot, rep.Status = r.Boot, nil
		rep.Starts++
	case r.Kind == audit.KindExit && r.Main && r.Container == 1:
		rep.Status = r.Status
	case r.Action == audit.ActionSeal:
		rep.Phase = audit.Sealed
	}
	if r.Verdict == audit.Deny {
		rep.Denied += r.Events()
	}
}

// reached reports whether a record is of outbound traffic that was let through.
func reached(r audit.Record) bool {
	return (r.Kind == audit.KindConnect || r.Kind == audit.KindHTTP) && !r.Inbound && !r.Closed && r.Verdict != audit.Deny
}

func fileOf(r audit.Record) string { return cmp.Or(path.Join(r.Workspace, r.Path), "(others)") }

func outcomeOf(r audit.Record) string {
	switch {
	case r.Error != "":
		return string(r.Outcome) + ": " + r.Error
	case r.Flagged && r.Outcome == audit.Written:
		return "written, flagged"
	}
	return string(r.Outcome)
}

func request(r audit.Record) string {
	if r.Method == "" {
		return r.Destination()
	}
	return strings.TrimSuffix(r.Method+" "+r.Destination()+r.Path+", "+r.Operation(), ", ")
}

func denial(r audit.Record) string {
	text := string(r.Kind) + ": " + r.Reason
	if r.Rule != "" {
		text += " (" + r.Rule + ")"
	}
	switch {
	case r.Closed:
		return "closed " + text
	case r.Verdict == audit.WouldDeny:
		return "would deny " + text
	}
	return text
}

func failure(r audit.Record) string {
	if r.Error != "" {
		return ", failed"
	}
	return ""
}
