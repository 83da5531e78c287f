package shim

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v3"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/errdefs"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/sandboxtest"
)

// fakeHost is a task service whose sandbox has a fake VM, and whose events are kept.
type fakeHost struct {
	*service
	t   *testing.T
	rig *sandboxtest.Rig

	eventsMu sync.Mutex
	topics   []string
}

func newFakeHost(t *testing.T, pod bool) *fakeHost {
	h := &fakeHost{t: t, rig: sandboxtest.New(t, pod)}
	h.service = &service{backend: h, events: h, lifecycle: semaphore.NewWeighted(1), containers: map[string]*container{}, creating: map[string]func(){}}
	return h
}

func (h *fakeHost) add(ctx context.Context, _ *container, r *task.CreateTaskRequest, onOOM func()) (*sandbox.Container, error) {
	var w sandboxtest.Workload
	switch r.ID {
	case "broken":
		w.CreateError = fmt.Errorf("no such program: %w", errdefs.ErrNotImplemented)
	case "stalled":
		<-ctx.Done()
		return nil, ctx.Err()
	case "slow":
		time.Sleep(time.Second)
	}
	return h.rig.Add(w, onOOM)
}

func (h *fakeHost) close() { h.rig.Close() }
func (h *fakeHost) flush() {}

func (h *fakeHost) publish(topic string, _ proto.Message) {
	h.eventsMu.Lock()
	defer h.eventsMu.Unlock()
	h.topics = append(h.topics, strings.TrimPrefix(topic, "/tasks/"))
}

func (h *fakeHost) published() []string {
	synctest.Wait()
	h.eventsMu.Lock()
	defer h.eventsMu.Unlock()
	return slices.Clone(h.topics)
}

func (h *fakeHost) must(_ any, err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h *fakeHost) create(id string) (any, error) {
	bundle := h.t.TempDir()
	h.must(nil, os.WriteFile(filepath.Join(bundle, "config.json"), []byte("{}"), 0o600))
	return h.Create(h.t.Context(), &task.CreateTaskRequest{ID: id, Bundle: bundle})
}

func (h *fakeHost) run(id string) {
	h.t.Helper()
	h.must(h.create(id))
	h.must(h.Start(h.t.Context(), &task.StartRequest{ID: id}))
}

func (h *fakeHost) exec(id, execID, stdout string) (any, error) {
	spec := &anypb.Any{Value: []byte(`{"args": ["true"], "cwd": "/"}`)}
	return h.Exec(h.t.Context(), &task.ExecProcessRequest{ID: id, ExecID: execID, Spec: spec, Stdout: stdout})
}

func (h *fakeHost) kill(id string) (any, error) {
	return h.Kill(h.t.Context(), &task.KillRequest{ID: id, Signal: uint32(unix.SIGKILL)})
}

func (h *fakeHost) wait(id, execID string) uint32 {
	h.t.Helper()
	reply, err := h.Wait(h.t.Context(), &task.WaitRequest{ID: id, ExecID: execID})
	h.must(reply, err)
	return reply.ExitStatus
}

func (h *fakeHost) delete(id string) (any, error) {
	return h.Delete(h.t.Context(), &task.DeleteRequest{ID: id})
}

func TestEventsComeInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, ctx := newFakeHost(t, false), t.Context()
		h.run("a")
		h.must(h.exec("a", "e", ""))
		h.must(h.Start(ctx, &task.StartRequest{ID: "a", ExecID: "e"}))
		h.must(h.Pause(ctx, &task.PauseRequest{ID: "a"}))
		h.must(h.Resume(ctx, &task.ResumeRequest{ID: "a"}))
		if _, err := h.delete("a"); !errdefs.IsFailedPrecondition(err) {
			t.Errorf("deleting a container that is running: %v", err)
		}
		h.rig.Agent.Exit(sandbox.FirstID, 7)
		if main, exec := h.wait("a", ""), h.wait("a", "e"); main != 7 || exec != statusKilled {
			t.Errorf("the container exited with %d, and its exec with %d", main, exec)
		}
		h.must(h.delete("a"))
		if got := strings.Join(h.published(), " "); got != "create start exec-added exec-started paused resumed exit exit delete" {
			t.Errorf("got the events %s", got)
		}
	})
}

func TestAnExitIsReportedOnceTheNetworkIsDrainedAndCut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t, false)
		h.rig.DrainTime.Store(int64(5 * time.Second))
		h.run("a")
		h.rig.Agent.Exit(sandbox.FirstID, 0)
		time.Sleep(4 * time.Second)
		if state, err := h.State(t.Context(), &task.StateRequest{ID: "a"}); state.GetStatus() != tasktypes.Status_RUNNING {
			t.Errorf("while its connections drain it is %v, %v", state.GetStatus(), err)
		}
		if status := h.wait("a", ""); status != 0 || h.rig.NetworkClosed.Load() != 1 {
			t.Errorf("it exited with %d, and the network was closed %d times", status, h.rig.NetworkClosed.Load())
		}
	})
}

func TestAFailedCreateLeavesNothingAndIsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t, false)
		if _, err := h.create("broken"); !strings.Contains(fmt.Sprint(err), "no such program") || errdefs.IsNotImplemented(err) {
			t.Errorf("got %v", err)
		}
		if state := h.rig.State(); state != sandbox.Stopped || !h.isEmpty() || len(h.published()) > 0 {
			t.Errorf("the sandbox is %v, with the events %v", state, h.published())
		}
	})
}

// isOpen reports whether this process has a file open.
func isOpen(path string) bool {
	links, _ := filepath.Glob("/proc/self/fd/*")
	return slices.ContainsFunc(links, func(link string) bool {
		target, _ := os.Readlink(link)
		return target == path
	})
}

// Exec opens its streams after it has looked at the container, which Delete may remove meanwhile.
func TestADeleteDuringACreateLeavesNoContainer(t *testing.T) {
	for _, id := range []string{"stalled", "slow"} {
		synctest.Test(t, func(t *testing.T) {
			h := newFakeHost(t, false)
			var create sync.WaitGroup
			create.Go(func() { _, _ = h.create(id) })
			synctest.Wait()
			if _, err := h.delete(id); err != nil && !errdefs.IsNotFound(err) {
				t.Error(err)
			}
			create.Wait()
			if !h.isEmpty() || h.rig.NetworkClosed.Load() != 1 {
				t.Errorf("the %s container is left, or its network was closed %d times", id, h.rig.NetworkClosed.Load())
			}
		})
	}
}

// fakeShutdown notes that the shim would have ended.
type fakeShutdown struct {
	shutdown.Service
	ended bool
}

func (s *fakeShutdown) Shutdown() { s.ended = true }

func TestOnlyAShimThatWasNeverUsedEndsByItself(t *testing.T) {
	for _, used := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			h, process := newFakeHost(t, false), &fakeShutdown{}
			h.shutdown, h.address = process, "unix://"+t.TempDir()+"/socket"
			if used {
				h.must(h.create("a"))
				h.must(h.delete("a"))
			}
			if h.endIfUnused(); process.ended == used {
				t.Errorf("used: %t; ended: %t", used, process.ended)
			}
		})
	}
}

func TestAnExecThatLosesTheRaceWithDeleteIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t, false)
		h.run("a")
		c, err := h.container("a")
		h.must(c, err)
		h.must(h.kill("a"))
		h.wait("a", "")
		h.must(h.delete("a"))
		if err := c.addExec(newProcess("late", stdioPaths{})); !errdefs.IsFailedPrecondition(err) {
			t.Errorf("got %v", err)
		}
	})
}

func TestTaskCallsInRandomOrders(t *testing.T) {
	for seed := range uint64(100) {
		synctest.Test(t, func(t *testing.T) {
			h, r, ctx := newFakeHost(t, true), rand.New(rand.NewPCG(seed, 0)), t.Context()
			ids, output := []string{"pod", "a", "b"}, filepath.Join(t.TempDir(), "output")
			h.must(nil, os.WriteFile(output, nil, 0o600))
			for _, id := range ids {
				h.run(id)
			}
			// Most of these fail, by design.
			var calls sync.WaitGroup
			for range 40 {
				id, execID := ids[r.IntN(len(ids))], fmt.Sprint("e", r.IntN(4))
				execAndStart := func() {
					_, _ = h.exec(id, execID, output)
					_, _ = h.Start(ctx, &task.StartRequest{ID: id, ExecID: execID})
				}
				choices := []func(){
					execAndStart, execAndStart, execAndStart,
					func() { _, _ = h.exec(id, execID, output) },
					func() { _, _ = h.Kill(ctx, &task.KillRequest{ID: id, ExecID: execID, Signal: uint32(unix.SIGTERM)}) },
					func() { _, _ = h.Delete(ctx, &task.DeleteRequest{ID: id, ExecID: execID}) },
					func() { _, _ = h.Stats(ctx, &task.StatsRequest{ID: id}) },
					func() { _, _ = h.rig.Save(ctx, h.rig.Snapshot()) },
					func() { _ = h.rig.Suspend(ctx) },
					func() { _, _ = h.kill(id) },
					func() { _, _ = h.delete(id) },
				}
				calls.Go(choices[r.IntN(len(choices))])
				time.Sleep([]time.Duration{0, 0, sandboxtest.CallTime, 5 * time.Second}[r.IntN(4)])
			}
			calls.Wait()

			for _, id := range ids {
				if _, err := h.container(id); err != nil {
					continue
				}
				if _, err := h.kill(id); err != nil && !errors.Is(err, errdefs.ErrNotFound) {
					t.Errorf("seed %d: kill %s: %v", seed, id, err)
				}
				h.wait(id, "")
				h.must(h.delete(id))
			}
			counts := map[string]int{}
			for _, topic := range h.published() {
				counts[topic]++
			}
			if counts["delete"] != len(ids) || counts["exit"] != len(ids)+counts["exec-started"] {
				t.Errorf("seed %d: the events are %v", seed, counts)
			}
			if h.rig.State() != sandbox.Stopped || h.rig.Agent.OpenStreams() > 0 || isOpen(output) {
				t.Errorf("seed %d: the sandbox is %v, with %d streams, and its output's file is open: %v", seed, h.rig.State(), h.rig.Agent.OpenStreams(), isOpen(output))
			}
		})
	}
}
