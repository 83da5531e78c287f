// Package mcpserver offers one sandbox as the tools of an MCP server.
package mcpserver

import (
	"context"
	"io"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentbox/agentbox/internal/version"
)

const instructions = "These tools work in a sandbox: a Linux VM that has the user's project at its usual path, where commands start. " +
	"It reaches only the hosts that the user has allowed, so do not retry a lookup or a connection that is refused; tell the user which host you need. " +
	"Writes to files that could run code on the host, such as git hooks, succeed here, and wait for the user's review."

// Serve answers a client until that closes in, or ctx ends.
func Serve(ctx context.Context, s *Session, in io.ReadCloser, out io.WriteCloser) error {
	server := mcp.NewServer(&mcp.Implementation{Name: "agentbox", Version: version.Version}, &mcp.ServerOptions{Instructions: instructions})
	readOnly := &mcp.ToolAnnotations{ReadOnlyHint: true}
	addTool(server, &mcp.Tool{Name: "run_command", Description: "Run a shell command in the sandbox, and wait for it. " +
		"Each has a shell of its own. To leave a server running, end its command with & and send its output to a file."}, s.runCommand)
	addTool(server, &mcp.Tool{Name: "read_file", Description: "Read a file in the sandbox, up to 256 KiB at a time.", Annotations: readOnly}, s.readFile)
	addTool(server, &mcp.Tool{Name: "write_file", Description: "Make or overwrite a file in the sandbox, and the directories that it is in."}, s.writeFile)
	addTool(server, &mcp.Tool{Name: "list_files", Description: "List a directory in the sandbox.", Annotations: readOnly}, s.listFiles)
	addTool(server, &mcp.Tool{Name: "snapshot", Description: "Save the sandbox's files, memory and processes, to restore later in this session."}, s.snapshot)
	addTool(server, &mcp.Tool{Name: "restore", Description: "Take the sandbox back to a snapshot. " +
		"The user's own copy of the project is not taken back, and from then on gets no change until the user applies it."}, s.restore)
	return server.Run(ctx, &mcp.IOTransport{Reader: in, Writer: out})
}

func addTool[In, Out any](server *mcp.Server, tool *mcp.Tool, call func(context.Context, In) (Out, error)) {
	mcp.AddTool(server, tool, func(ctx context.Context, _ *mcp.CallToolRequest, in In) (*mcp.CallToolResult, Out, error) {
		out, err := call(ctx, in)
		return nil, out, err
	})
}
