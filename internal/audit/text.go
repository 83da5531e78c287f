package audit

import (
	"cmp"
	"fmt"
	"net"
	"path"
	"strconv"
	"strings"

	"github.com/agentbox/agentbox/internal/util/escape"
)

const (
	// maxText bounds each field of a record, and a command's arguments together.
	maxText = 2048
	maxArgs = 64
	elided  = escape.Ellipsis
)

// Printable escapes text and cuts it to the length of a record's field. A second call changes nothing.
func Printable(text string) string { return escape.Truncate(text, maxText) }

// printable returns the record with all of its text bounded and escaped.
func (r Record) printable() Record {
	for _, field := range []*string{
		&r.Sandbox, (*string)(&r.Source), (*string)(&r.Kind), (*string)(&r.Verdict), &r.Host, &r.Address, &r.Method,
		&r.Path, &r.Secret, &r.Action, &r.Rule, &r.Reason, &r.Fix, &r.Error, &r.Ref, &r.Old, &r.New, &r.Mutation, &r.Tool,
		&r.Name, &r.Namespace, &r.Accelerator, (*string)(&r.Phase), &r.Release, &r.From, &r.Workspace, (*string)(&r.Outcome),
	} {
		*field = Printable(*field)
	}
	args, room := r.Command, maxText
	r.Command = nil
	for i, arg := range args {
		if room <= 0 || i == maxArgs {
			r.Command = append(r.Command, elided)
			break
		}
		arg = escape.Truncate(arg, room)
		r.Command, room = append(r.Command, arg), room-len(arg)
	}
	return r
}

// Destination returns the host and port of a decision.
func (r Record) Destination() string {
	switch {
	case r.Inbound:
		return fmt.Sprintf("inbound port %d", r.Port)
	case r.Host == "" && r.Folded:
		return "(others)"
	case r.Port == 0:
		return cmp.Or(r.Host, "(no name)")
	case r.UDP:
		return "udp://" + net.JoinHostPort(r.Host, strconv.Itoa(int(r.Port)))
	}
	return net.JoinHostPort(r.Host, strconv.Itoa(int(r.Port)))
}

// Operation says what the body of a request asked for, or returns "".
func (r Record) Operation() string {
	switch {
	case r.Ref != "":
		return fmt.Sprintf("%s %.12s..%.12s", r.Ref, r.Old, r.New)
	case r.Mutation != "":
		return "mutation " + r.Mutation
	case r.Tool != "":
		return "tool " + r.Tool
	}
	return ""
}

// CommandLine returns the command, with quotes where an argument needs them.
func (r Record) CommandLine() string {
	words := make([]string, len(r.Command))
	for i, arg := range r.Command {
		words[i] = arg
		if arg == "" || strings.ContainsAny(arg, ` '"`) {
			words[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

// ShowCommand returns a command line as the log would have it: bounded, escaped, and without credentials.
func ShowCommand(args []string) string {
	return Record{Command: args}.redact().printable().CommandLine()
}

// Describe says in a line what happened, leaving out the time, the kind and the verdict.
func (r Record) Describe() string {
	var b strings.Builder
	add := func(present bool, format string, args ...any) {
		if present {
			fmt.Fprintf(&b, format, args...)
		}
	}
	switch r.Kind {
	case KindStart:
		add(!r.Folded, "%s, %d CPUs, %d MiB, phase %s", r.Accelerator, r.CPUs, r.Memory>>20, r.Phase)
		add(r.From != "", ", from the snapshot %s", r.From)
	case KindPolicy:
		b.WriteString(strings.TrimSpace(r.Action + " " + r.Rule))
	case KindMount:
		add(!r.Folded, "%s, whose files are not logged", r.Workspace)
	case KindFile:
		if r.Action == ActionKeep {
			b.WriteString("undo cannot restore " + cmp.Or(path.Join(r.Workspace, r.Path), "more files"))
			break
		}
		add(!r.Folded, "%s %s: ", r.Action, path.Join(r.Workspace, r.Path))
		b.WriteString(string(r.Outcome))
		add(r.Flagged, ", flagged")
	case KindExec, KindProcess, KindExit:
		if r.Status != nil {
			fmt.Fprintf(&b, "status %d from ", *r.Status)
		}
		add(r.PID != 0, "[guest pid %d, parent %d] ", r.PID, r.Parent)
		b.WriteString(cmp.Or(r.CommandLine(), "(unknown)"))
	default:
		add(r.Secret != "", "%s to ", r.Secret)
		add(r.Method != "", "%s ", r.Method)
		b.WriteString(r.Destination() + r.Path)
		add(r.Operation() != "", ", %s", r.Operation())
		if r.Status != nil {
			fmt.Fprintf(&b, " answered %d", *r.Status)
		}
		add(r.Closed, " closed")
	}
	add(r.Reason != "", ": %s", r.Reason)
	add(r.Rule != "" && r.Kind != KindPolicy, " (%s)", r.Rule)
	add(r.Fix != "", "; to allow it, add %s", r.Fix)
	add(r.Error != "", "; failed: %s", r.Error)
	add(r.Count > 1, " [%d times]", r.Count)
	return b.String()
}
