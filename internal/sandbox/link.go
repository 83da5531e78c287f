package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/vmm"
)

// These are generous, as callTimeout is.
const (
	restoreTimeout = 30 * time.Second
	bootTimeout    = 2 * time.Minute
)

// link is a VM whose agent has answered.
type link struct {
	vm      vmm.VM
	session *yamux.Session
	client  *ttrpc.Client
	agent   api.AgentClient
	events  api.Agent_EventsClient
	kernel  string
	// restored says that the VM came from a template or a snapshot.
	restored bool
	// breach is the first way in which the guest broke the protocol.
	breach atomic.Pointer[error]
}

func (l *link) noteBreach(err error) { l.breach.CompareAndSwap(nil, &err) }

// restoreOrBoot restores a VM from a template, or boots one if that is nil or fails.
func restoreOrBoot(config vmm.Config, template *vmm.Template) starter {
	return func(life context.Context, nic *os.File) (*link, error) {
		config.NIC = nic
		greet := func(l *link) error {
			return l.greet(life, min(l.vm.MaxInodes(), size{memory: config.Memory}.maxInodes()))
		}
		if template == nil {
			return connect(life, config, bootTimeout, greet)
		}
		restore := config
		restore.Restore = template.Dir
		intact := make(chan error, 1)
		go func() { intact <- template.Check(life) }()
		l, fault := connect(life, restore, restoreTimeout, func(l *link) error {
			if err := <-intact; err != nil {
				return err
			}
			return greet(l)
		})
		if fault == nil || life.Err() != nil {
			return l, fault
		}
		log.L.WithError(fault).Warn("could not restore the template, so the VM boots afresh")
		l, err := connect(life, config, bootTimeout, greet)
		if err == nil { // Otherwise the trouble is this sandbox's own.
			template.Reject(fault)
		}
		return l, err
	}
}

// connect starts a VM that ends with life. greet must open the session.
func connect(life context.Context, config vmm.Config, patience time.Duration, greet func(*link) error) (_ *link, err error) {
	l := &link{restored: config.Restore != ""}
	if l.vm, err = vmm.Start(config); err != nil {
		return nil, fmt.Errorf("start the VM: %w", err)
	}
	context.AfterFunc(life, l.vm.Close)
	late := time.AfterFunc(patience, l.vm.Close)
	if err = greet(l); err == nil {
		if l.events, err = l.agent.Events(life, &emptypb.Empty{}); err != nil {
			err = fromGuest(err)
		}
	}
	if !late.Stop() {
		err = withConsole(fmt.Errorf("the guest did not answer within %v", patience), l.vm)
	} else if err != nil {
		err = l.explain(err)
	}
	if err != nil {
		l.hangUp()
		return nil, err
	}
	return l, nil
}

func (l *link) openSession() (err error) {
	if l.session, err = yamux.Client(screenSession(l.vm.Control(), l.noteBreach), api.SessionConfig()); err != nil {
		return err
	}
	// The guest has no reason to open a stream.
	err = l.session.GoAway()
	control, openErr := l.session.OpenStream()
	if err = errors.Join(err, openErr); err != nil {
		return err
	}
	l.client = ttrpc.NewClient(screenMessages(api.Stream{Stream: control}, l.noteBreach))
	l.agent = api.NewAgentClient(l.client)
	return nil
}

// greet gives the guest what makes it unlike any other from its template.
func (l *link) greet(life context.Context, maxInodes uint64) error {
	if err := l.openSession(); err != nil {
		return err
	}
	// The clock is read once the agent answers, or it would be behind by the time that starting takes.
	if _, err := l.agent.StepClock(life, &api.StepClockRequest{}); err != nil {
		return fromGuest(err)
	}
	reply, err := l.agent.Init(life, &api.InitRequest{UnixNanos: time.Now().UnixNano(), Entropy: entropy(), MaxInodes: maxInodes})
	if err != nil {
		return fromGuest(err)
	}
	l.kernel = printable(reply.KernelRelease)
	return nil
}

func entropy() []byte {
	seed := make([]byte, 64)
	rand.Read(seed)
	return seed
}

// serve handles the agent's events until the connection breaks.
func (l *link) serve(onEvent func(*api.Event)) error {
	for {
		event, err := l.events.Recv()
		if err != nil {
			return fmt.Errorf("lost the guest's agent: %w", fromGuest(err))
		}
		if onEvent != nil {
			onEvent(event)
		}
	}
}

// explain follows a broken connection. A dying VM breaks that first, and its own account is the better one.
func (l *link) explain(err error) error {
	if breach := l.breach.Load(); breach != nil {
		return *breach
	}
	select {
	case <-l.vm.Done():
		err = l.vm.Err()
	case <-time.After(time.Second):
	}
	return withConsole(err, l.vm)
}

// hangUp stops the VM, and waits until it is gone.
func (l *link) hangUp() {
	l.vm.Close()
	if l.session != nil {
		l.session.Close()
	}
	if l.client != nil {
		l.client.Close()
	}
}
