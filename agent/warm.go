package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// The numbers of the container that warms the guest up, and of its exec. The first is the one that a sandbox's
// first container gets, so that finds its scratch directories made.
const (
	warmContainer = 1 + iota
	warmExec
)

// warmUpTimeout is longer than the host waits.
const warmUpTimeout = 5 * time.Minute

// warmUpIfAsked serves the request that may come before the session: see [api.WarmUp].
func (a *agent) warmUpIfAsked() error {
	for {
		first, err := a.port.in.Peek(1)
		if err != nil || first[0] != api.WarmUp {
			return err
		}
		request, err := a.port.in.ReadBytes('\n')
		if err == nil {
			err = a.warmUp(request[1:])
		}
		if err == nil {
			_, err = a.port.Write([]byte{api.WarmUp})
		}
		if err != nil {
			return fmt.Errorf("warm up: %w", err)
		}
	}
}

// warmUp does now what the first container would otherwise wait for, and leaves in memory only what that will use.
// It must use nothing that the kernel makes up once and keeps, such as boot_id or the secret of TCP's sequence numbers.
func (a *agent) warmUp(config []byte) error {
	var spec specs.Spec
	if err := errors.Join(json.Unmarshal(config, &spec), mount("/", api.WarmUpRoot, "", unix.MS_BIND, "")); err != nil {
		return err
	}
	request := &api.CreateContainerRequest{Container: warmContainer, Spec: config, Copies: []*api.Copy{{Path: "/etc/hosts"}}}
	if _, without := spec.Annotations[api.WarmUpWithoutDisk]; !without {
		for _, m := range spec.Mounts {
			if m.Source == "" {
				request.Scratch = append(request.Scratch, m.Destination)
			}
		}
	}
	process, err := json.Marshal(spec.Process)
	if err != nil {
		return err
	}
	return withOnlyUsedPages(func() error {
		err := a.inOwnSession(func(client api.AgentClient, session *yamux.Session) error {
			return a.runWarmContainer(client, session, request, process)
		})
		unix.Sync() // Or each VM would write the scratch directories out.
		debug.FreeOSMemory()
		return err
	})
}

// inOwnSession lets use stand in for the host.
func (a *agent) inOwnSession(use func(api.AgentClient, *yamux.Session) error) error {
	ours, theirs := net.Pipe()
	served := make(chan error, 1)
	go func() { served <- a.serve(theirs) }()
	defer func() { ours.Close(); <-served; a.events.reset() }()
	session, err := yamux.Client(ours, api.SessionConfig())
	if err != nil {
		return err
	}
	defer session.Close()
	control, err := session.Open()
	if err != nil {
		return err
	}
	client := ttrpc.NewClient(control)
	defer client.Close()
	return use(api.NewAgentClient(client), session)
}

// runWarmContainer makes the requests of a start and an exec. That builds the tables which the agent's libraries make
// on first use, and fills the page cache and crun's cache of compiled seccomp profiles.
func (a *agent) runWarmContainer(client api.AgentClient, session *yamux.Session, create *api.CreateContainerRequest, process []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), warmUpTimeout)
	defer cancel()
	events, err := client.Events(ctx, &empty{})
	if err != nil {
		return err
	}
	output, err := session.OpenStream()
	if err != nil {
		return err
	}
	input, err := session.OpenStream()
	if err != nil {
		return err
	}
	create.Stdio = &api.Stdio{Stdin: input.StreamID(), Stdout: output.StreamID()}
	awaitExit := func(id uint32) error {
		for {
			event, err := events.Recv()
			if exit := event.GetExit(); err != nil || exit.GetProcess() == id && exit.Status == 0 {
				return err
			} else if exit != nil {
				return fmt.Errorf("process %d exited with status %d", exit.Process, exit.Status)
			}
		}
	}
	for _, step := range []func() error{
		func() error { return errorOf(client.StepClock(ctx, &api.StepClockRequest{})) },
		func() error { // The share is not mounted yet, so this finds nothing to do.
			root := &api.Invalidation{Mount: api.ShareDir + "/warm", Caching: &api.MountCaching{Watched: true}}
			return errorOf(client.Invalidate(ctx, &api.Invalidations{Mounts: []*api.Invalidation{root}}))
		},
		func() error { return errorOf(client.CreateContainer(ctx, create)) },
		func() error { return errorOf(client.SetNetwork(ctx, &api.Network{})) },
		func() error {
			return errorOf(client.Exec(ctx, &api.ExecRequest{Container: warmContainer, Process: warmExec, Spec: process}))
		},
		func() error { return awaitExit(warmExec) },
		func() error { return errorOf(client.StartContainer(ctx, &api.ContainerRef{Container: warmContainer})) },
		func() error { return errorOf(io.Copy(io.Discard, output)) },
		func() error { return awaitExit(warmContainer) },
		func() error { return errorOf(client.Hangup(ctx, &api.HangupRequest{Stream: input.StreamID()})) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	c, err := a.container(warmContainer)
	if err != nil {
		return err
	}
	a.mu.Lock()
	delete(a.containers, c.id)
	a.mu.Unlock()
	return a.destroy(c)
}

func errorOf[T any](_ T, err error) error { return err }
