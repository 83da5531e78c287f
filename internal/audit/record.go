// Package audit writes and reads a sandbox's log: JSON Lines, capped in size, with repeats folded
// into counts. docs/audit.md describes the format.
package audit

import "time"

// Version is that of the records which this release writes and reads. New fields do not change it.
const Version = 1

// Source says who vouches for a record.
type Source string

// The sources.
const (
	Host  Source = "host"
	Guest Source = "guest" // a claim that the host cannot check
)

// Kind says what a record is about.
type Kind string

// The kinds of record.
const (
	KindStart   Kind = "start"   // a VM starts
	KindExec    Kind = "exec"    // the engine runs a command
	KindProcess Kind = "process" // a process in the guest runs a program
	KindDNS     Kind = "dns"
	KindConnect Kind = "connect"
	KindHTTP    Kind = "http"
	KindPush    Kind = "push"    // the update of one ref
	KindGraphQL Kind = "graphql" // a query, or one mutation
	KindMCP     Kind = "mcp"     // the call of a tool
	KindSecret  Kind = "secret"
	KindAsk     Kind = "ask"   // a request starts to wait for a person
	KindFile    Kind = "file"  // the guest changes or reads a file of a workspace
	KindMount   Kind = "mount" // a container gets a workspace that has no guard
	KindPolicy  Kind = "policy"
	KindExit    Kind = "exit" // a command of the engine's ends
)

// Verdict is the outcome of a decision.
type Verdict string

// The verdicts.
const (
	Allow     Verdict = "allow"
	Deny      Verdict = "deny"
	WouldDeny Verdict = "would-deny"
	Ask       Verdict = "ask" // a lookup that got a stand-in address
)

// Phase says whether setup's rules and secrets apply.
type Phase string

// The phases.
const (
	Setup  Phase = "setup"
	Sealed Phase = "sealed"
)

// The actions of policy records, besides those of live changes.
const (
	ActionSeal     = "seal"
	ActionWarning  = "warning"
	ActionSuspend  = "suspend"
	ActionResume   = "resume"
	ActionSnapshot = "snapshot"
	// ActionPause says that the host has paused the VM, for the record's Reason, such as a full disk.
	// ActionContinue says that it runs again.
	ActionPause    = "pause"
	ActionContinue = "continue"
	// ActionStop is for ttl and idle.
	ActionStop = "stop"
	// These are a person's answers about a request that waits, which the record has as its Rule.
	ActionAllowOnce = "allow-once"
	ActionDenyOnce  = "deny-once"
)

// The actions of file records.
const (
	ActionCreate = "create"
	ActionWrite  = "write"
	ActionRemove = "remove"
	ActionRead   = "read"
	// ActionKeep is logged only when it fails: undo cannot bring the file back.
	ActionKeep = "keep"
	// ActionConnect is on a granted socket.
	ActionConnect = "connect"
)

// Outcome says what became of an action on a file.
type Outcome string

// The outcomes.
const (
	Written Outcome = "written"
	Held    Outcome = "held"
	Refused Outcome = "refused"
	Read    Outcome = "read"
	Relayed Outcome = "relayed"
	Failed  Outcome = "failed"
)

// Record is a line of the log. [Log.Add] sets Version, Time and Sandbox.
type Record struct {
	Version int       `json:"v"`
	Time    time.Time `json:"time"`
	Sandbox string    `json:"sandbox"`
	Source  Source    `json:"source"`
	Kind    Kind      `json:"kind"`

	Verdict Verdict `json:"verdict,omitempty"`
	Host    string  `json:"host,omitempty"`
	Port    uint16  `json:"port,omitempty"`
	Address string  `json:"address,omitempty"`
	UDP     bool    `json:"udp,omitempty"`
	// Inbound marks a decision on a port of the guest's own.
	Inbound bool `json:"inbound,omitempty"`
	// Private says that only a rule for private addresses allowed the request.
	Private bool `json:"private,omitempty"`
	// Closed says that the request had been allowed, and was ended by a change of policy.
	Closed bool   `json:"closed,omitempty"`
	Method string `json:"method,omitempty"`
	Path   string `json:"path,omitempty"`
	Secret string `json:"secret,omitempty"`
	Action string `json:"action,omitempty"`
	Rule   string `json:"rule,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Fix is the annotation, as KEY=VALUE, that would allow what was denied.
	Fix   string `json:"fix,omitempty"`
	Error string `json:"error,omitempty"`
	// Status is that of an HTTP response or an exit.
	Status *int `json:"status,omitempty"`

	// Ref is what a push updates, from the object Old to New. All zeros stands for none.
	Ref      string `json:"ref,omitempty"`
	Old      string `json:"old,omitempty"`
	New      string `json:"new,omitempty"`
	Mutation string `json:"mutation,omitempty"`
	Tool     string `json:"tool,omitempty"`

	// Workspace is the directory on the host that is mounted, or that a file's Path is relative to.
	Workspace string  `json:"workspace,omitempty"`
	Outcome   Outcome `json:"outcome,omitempty"`
	// Flagged marks a file that the host may run, by itself or when asked.
	Flagged bool `json:"flagged,omitempty"`

	// Container numbers a sandbox's containers from 1, anew at each start.
	Container uint32 `json:"container,omitempty"`
	// Main marks a container's first process.
	Main    bool     `json:"main,omitempty"`
	Command []string `json:"command,omitempty"`
	UID     *uint32  `json:"uid,omitempty"`
	PID     uint32   `json:"pid,omitempty"`
	Parent  uint32   `json:"ppid,omitempty"`

	Boot

	// Count is how many events the record stands for, if more than one. Time is then the last one's.
	Count int64 `json:"count,omitempty"`
	// Folded says that those events differed, in details which a flood left no room for.
	Folded bool `json:"folded,omitempty"`
}

// Boot is what a start record says.
type Boot struct {
	Name        string `json:"name,omitempty"`
	Namespace   string `json:"namespace,omitempty"`
	Docker      bool   `json:"docker,omitempty"`
	Accelerator string `json:"accelerator,omitempty"`
	CPUs        int    `json:"cpus,omitempty"`
	Memory      int64  `json:"memory,omitempty"`
	Phase       Phase  `json:"phase,omitempty"`
	Release     string `json:"release,omitempty"`
	// From is the snapshot that the sandbox is a fork of.
	From string `json:"from,omitempty"`
}

// Events returns how many events the record stands for.
func (r Record) Events() int64 { return max(r.Count, 1) }

// Denied reports whether the record is of a denial, or of what only audit mode let through.
func (r Record) Denied() bool { return r.Verdict == Deny || r.Verdict == WouldDeny }
