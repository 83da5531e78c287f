package integration

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	containers "github.com/containerd/containerd/api/services/containers/v1"
	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/fifo"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/anypb"
)

// taskExec returns a function that runs a command in a container, as a client that is connected to containerd
// already would: it creates and starts an exec, reads its output, waits for it and deletes it.
func taskExec(t testing.TB, id string, args ...string) func() {
	conn, err := grpc.NewClient("unix:/run/containerd/containerd.sock", grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	ctx := metadata.AppendToOutgoingContext(context.Background(), "containerd-namespace", "default")
	record, err := containers.NewContainersClient(conn).Get(ctx, &containers.GetContainerRequest{ID: id})
	check(t, err)
	var spec specs.Spec
	check(t, json.Unmarshal(record.Container.Spec.Value, &spec))
	spec.Process.Args = args
	process, err := json.Marshal(spec.Process)
	check(t, err)

	client, dir := tasks.NewTasksClient(conn), t.TempDir()
	return func() {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		exec := unique()
		var output sync.WaitGroup
		read := func(name string) string {
			path := filepath.Join(dir, exec+name)
			pipe, err := fifo.OpenFifo(ctx, path, syscall.O_RDONLY|syscall.O_CREAT|syscall.O_NONBLOCK, 0o600)
			check(t, err)
			output.Go(func() {
				_, _ = io.Copy(io.Discard, pipe) // The status tells whether it worked.
				pipe.Close()
				os.Remove(path)
			})
			return path
		}
		_, err := client.Exec(ctx, &tasks.ExecProcessRequest{
			ContainerID: id, ExecID: exec, Stdout: read("out"), Stderr: read("err"),
			Spec: &anypb.Any{TypeUrl: "types.containerd.io/opencontainers/runtime-spec/1/Process", Value: process},
		})
		check(t, err)
		_, err = client.Start(ctx, &tasks.StartRequest{ContainerID: id, ExecID: exec})
		check(t, err)
		exit, err := client.Wait(ctx, &tasks.WaitRequest{ContainerID: id, ExecID: exec})
		check(t, err)
		_, err = client.DeleteProcess(ctx, &tasks.DeleteProcessRequest{ContainerID: id, ExecID: exec})
		check(t, err)
		output.Wait()
		if exit.ExitStatus != 0 {
			t.Fatalf("%q exited with %d", args, exit.ExitStatus)
		}
	}
}
