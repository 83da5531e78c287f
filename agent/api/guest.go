package api

const (
	// AgentPath is the agent's program in the guest. Mounted at SealPath, it is the command that
	// ends the setup phase.
	AgentPath = "/init"
	// SealPath is where a container finds that command.
	SealPath = "/.agentbox/seal"
	// IdleFlag makes that program a first process which only waits, for a container that has no command of its own.
	IdleFlag = "--idle"

	// MaxMessage bounds, in bytes, each reply and event. The host stops a guest that sends more.
	MaxMessage = 256 << 10
	// MaxListeners keeps a Listeners event within that.
	MaxListeners = 4000
	// MaxProgramArgs bounds the arguments of a Program.
	MaxProgramArgs = 128
	// MaxSocketClients bounds the relayed connections that a guest has at once.
	MaxSocketClients = 64
)
