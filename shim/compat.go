package shim

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
)

// containerd 2.3 changed how a shim is started, and its library serves only the new way. This file
// serves the daemons from 1.7 to 2.2.

const ttrpcAddressEnv = "TTRPC_ADDRESS"

// startForOldContainerd carries out a start command that has its parameters on the command line,
// and answers with a bare address. It leaves any other command, and its input, to the library.
func startForOldContainerd() (handled bool, err error) {
	params := &bootapi.BootstrapParams{ContainerdTtrpcAddress: os.Getenv(ttrpcAddressEnv)}
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&params.InstanceID, "id", "", "")
	flags.StringVar(&params.Namespace, "namespace", "", "")
	flags.StringVar(&params.ContainerdGrpcAddress, "address", "", "")
	flags.StringVar(&params.ContainerdBinary, "publish-binary", "", "")
	debug := flags.Bool("debug", false, "")
	if isStart := flags.Parse(os.Args[1:]) == nil && flags.Arg(0) == "start"; !isStart {
		return false, nil
	}
	input, err := io.ReadAll(io.LimitReader(os.Stdin, 10<<20))
	if err != nil {
		return false, err
	}
	// An old daemon sends the runtime's options, which can decode as the new message by chance.
	var sent bootapi.BootstrapParams
	if proto.Unmarshal(input, &sent) == nil && sent.InstanceID == params.InstanceID && sent.Namespace == params.Namespace {
		return false, restoreStdin(input)
	}

	if *debug {
		params.LogLevel = bootapi.LogLevel_LOG_LEVEL_DEBUG
	}
	result, err := manager{}.Start(namespaces.WithNamespace(context.Background(), params.Namespace), params)
	if err != nil {
		return true, err
	}
	_, err = fmt.Print(result.Address)
	return true, err
}

func restoreStdin(input []byte) error {
	fd, err := unix.MemfdCreate("stdin", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	os.Stdin = os.NewFile(uintptr(fd), "stdin")
	_, err = os.Stdin.WriteAt(input, 0)
	return err
}

// RegisterTTRPC serves the task API under both of its names. A daemon that was given a bare address
// speaks version 2, whose messages are those of version 3.
func (s *service) RegisterTTRPC(server *ttrpc.Server) error {
	methods := map[string]ttrpc.Method{
		"Create": method(s.Create), "Start": method(s.Start), "Delete": method(s.Delete), "State": method(s.State),
		"Pids": method(s.Pids), "Pause": method(s.Pause), "Resume": method(s.Resume), "Checkpoint": method(s.Checkpoint),
		"Kill": method(s.Kill), "Exec": method(s.Exec), "ResizePty": method(s.ResizePty), "CloseIO": method(s.CloseIO),
		"Update": method(s.Update), "Wait": method(s.Wait), "Stats": method(s.Stats), "Connect": method(s.Connect),
		"Shutdown": method(s.Shutdown),
	}
	for _, name := range []string{"containerd.task.v2.Task", "containerd.task.v3.Task"} {
		server.RegisterService(name, &ttrpc.ServiceDesc{Methods: methods})
	}
	return nil
}
