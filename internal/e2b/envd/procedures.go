// Package envd defines the calls that E2B's SDK makes to a sandbox, under the name of E2B's own server for them.
package envd

// The paths of the procedures.
const (
	Start      = "/process.Process/Start"
	Connect    = "/process.Process/Connect"
	List       = "/process.Process/List"
	Update     = "/process.Process/Update"
	SendInput  = "/process.Process/SendInput"
	SendSignal = "/process.Process/SendSignal"
	CloseStdin = "/process.Process/CloseStdin"

	Stat     = "/filesystem.Filesystem/Stat"
	MakeDir  = "/filesystem.Filesystem/MakeDir"
	Move     = "/filesystem.Filesystem/Move"
	ListDir  = "/filesystem.Filesystem/ListDir"
	Remove   = "/filesystem.Filesystem/Remove"
	WatchDir = "/filesystem.Filesystem/WatchDir"
)

// The headers of a call.
const (
	KeyHeader          = "X-Api-Key"
	TokenHeader        = "X-Access-Token"
	TrafficTokenHeader = "E2b-Traffic-Access-Token"
	SandboxHeader      = "E2b-Sandbox-Id"
	PortHeader         = "E2b-Sandbox-Port"
)

// Port in PortHeader means these calls, and not a server in the sandbox.
const Port = 49983
