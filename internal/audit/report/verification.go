package report

import (
	"cmp"
	"fmt"
	"io"
	"time"
)

// The results of a verification.
const (
	Passed = "passed"
	Failed = "failed"
	// NotRun means that the command did not run to its end, for the reason in Error.
	NotRun = "not run"
)

// maxVerifications is how many a report shows unasked.
const maxVerifications = 5

// Verification is one run of `agentbox verify`. Its text is printable.
type Verification struct {
	// Version is that of the stored file.
	Version int       `json:"v"`
	Time    time.Time `json:"time"`
	Command string    `json:"command"`
	// Dir is where the command ran, relative to the checkout.
	Dir    string `json:"dir"`
	Setup  string `json:"setup,omitempty"`
	Result string `json:"result"`
	Status *int   `json:"exit_status,omitempty"`
	Error  string `json:"error,omitempty"`
	// Sandbox is the one that it ran in, whose log stays.
	Sandbox     string `json:"sandbox"`
	Image       string `json:"image"`
	ImageDigest string `json:"image_digest"`
	// Tree is the ID that git would give the files. Start and Head are the commits that the sandbox started from and was on.
	Tree  string `json:"tree"`
	Start string `json:"start_commit,omitempty"`
	Head  string `json:"head_commit,omitempty"`
	// Changed counts the files that differ from Start's, and Notable has those that bear on what the command checks.
	Changed int           `json:"changed_files"`
	Notable []ChangedFile `json:"notable_changes"`
	// LeftOut has the files whose uncommitted changes were not the sandbox's.
	LeftOut []string `json:"left_out"`
}

// ChangedFile is a change to a test, to a build file, or to an ignored file that was committed.
type ChangedFile struct {
	// Kind is "test", "build" or "ignored".
	Kind   string `json:"kind"`
	Action string `json:"action"`
	Path   string `json:"path"`
}

// Row is a line of a verification's summary.
type Row struct{ Label, Text string }

// Rows sums it up. Unless all is set, long lists are cut short, but never those of tests and build files that were there before.
func (v Verification) Rows(all bool) []Row {
	outcome := v.Command
	if v.Dir != "." {
		outcome += ", in " + v.Dir
	}
	if v.Result == Failed && v.Status != nil {
		outcome += fmt.Sprintf(" (exit status %d)", *v.Status)
	} else if v.Error != "" {
		outcome += ": " + v.Error
	}
	rows := []Row{
		{v.Result, outcome}, {"image", v.Image + " " + v.ImageDigest},
		{"tree", fmt.Sprintf("%s; files changed since %.12s: %d", v.Tree, cmp.Or(v.Start, "the start"), v.Changed)},
	}
	more := func(label string, count int) {
		if count > maxTextLines && !all {
			rows = append(rows, Row{label, fmt.Sprintf("and %d more, which `agentbox report --all` lists", count-maxTextLines)})
		}
	}
	added := 0
	for _, f := range v.Notable {
		if f.Action == "add" && f.Kind != "build" {
			if added++; added > maxTextLines && !all {
				continue
			}
		}
		rows = append(rows, Row{f.Kind + " file", fmt.Sprintf("%-7s %s", f.Action, f.Path)})
	}
	more("new files", added)
	if len(v.Notable) == 0 {
		rows = append(rows, Row{"unchanged", "tests and build files"})
	}
	for i, name := range v.LeftOut {
		if i < maxTextLines || all {
			rows = append(rows, Row{"left out", name + ": not the sandbox's change, and not committed"})
		}
	}
	more("left out", len(v.LeftOut))
	return rows
}

// WriteText writes the rows for a terminal.
func (v Verification) WriteText(w io.Writer, all bool) {
	for _, row := range v.Rows(all) {
		fmt.Fprintf(w, "  %-13s %s\n", row.Label, row.Text)
	}
}

func (rep *Report) latestVerifications(all bool) []Verification {
	if all {
		return rep.Verifications
	}
	return rep.Verifications[max(len(rep.Verifications)-maxVerifications, 0):]
}
