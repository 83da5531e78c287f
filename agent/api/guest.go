package api

const (
	// AgentPath is the agent's program in the guest. Mounted at SealPath, it is the command that
	// ends the setup phase.
	AgentPath = "/init"
	// SealPath is where a container finds that command.
	SealPath = "/.agentbox/seal"

	// MaxProgramArgs bounds the arguments of a Program.
	MaxProgramArgs = 128
	// MaxSocketClients bounds the relayed connections that a guest has at once.
	MaxSocketClients = 64
)
