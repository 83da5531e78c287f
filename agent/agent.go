// Package agent is the guest's PID 1. It runs containers with crun as the host asks, and enforces
// nothing: every rule is applied on the host.
package agent

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
	"github.com/hashicorp/yamux"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
)

type empty = emptypb.Empty

// agent implements api.AgentService.
type agent struct {
	reaper *reaper
	port   *hostPort
	// streams are those of the present session.
	streams   atomic.Pointer[streams]
	listeners *listeners
	events    *events
	forwards  forwards
	sealers   sealers
	clients   socketClients
	fileUsers *fileUsers
	// mountScratch mounts the scratch disk the first time that it is called.
	mountScratch func() error
	// cache is set instead if that disk outlasts the VM.
	cache atomic.Pointer[cacheDisk]

	mu         sync.Mutex
	containers map[uint32]*container
	processes  map[uint32]*process
}

// Run sets the guest up and serves the host. It returns only on failure.
func Run() error {
	if os.Getpid() != 1 {
		return errors.New("this program is the init of an agentbox guest, and runs only as PID 1")
	}
	if err := setUpSystem(); err != nil {
		return err
	}
	if err := quietThreads(); err != nil {
		return fmt.Errorf("set the timer slack: %w", err)
	}
	a := &agent{
		reaper:       newReaper(),
		events:       newEvents(),
		forwards:     forwards{open: map[string][]net.Listener{}},
		fileUsers:    newFileUsers(),
		mountScratch: sync.OnceValue(mountScratch),
		containers:   map[uint32]*container{},
		processes:    map[uint32]*process{},
	}
	var err error
	if a.listeners, err = watchListeners(a.events); err != nil {
		return fmt.Errorf("watch listening sockets: %w", err)
	}
	if err := watchPrograms(a.events); err != nil {
		return fmt.Errorf("watch for new programs: %w", err)
	}
	if err := a.sealers.listen(a.events); err != nil {
		return fmt.Errorf("listen for requests to seal: %w", err)
	}

	port, err := openPort()
	if err != nil {
		return err
	}
	a.port = &hostPort{in: bufio.NewReader(port), out: port, onReset: a.dropSession}
	if err := a.warmUpIfAsked(); err != nil {
		return err
	}
	for {
		err := a.serve(a.port)
		wasReset := a.port.wasReset.Swap(false)
		if !wasReset {
			return err
		}
		if err := a.port.confirmReset(); err != nil {
			return err
		}
	}
}

// serve serves one session, and says why it ended.
func (a *agent) serve(port io.ReadWriteCloser) error {
	session, err := yamux.Server(api.WholeFrames(port), api.SessionConfig())
	if err != nil {
		return err
	}
	defer session.Close()
	control, err := session.Accept()
	if err != nil {
		return fmt.Errorf("wait for the host: %w", err)
	}
	a.streams.Store(acceptStreams(session))

	server, err := ttrpc.NewServer(ttrpc.WithUnaryServerInterceptor(toStatus))
	if err != nil {
		return err
	}
	api.RegisterAgentService(server, a)
	api.RegisterOperationsService(server, a)
	return server.Serve(context.Background(), &controlListener{session: session, first: control})
}

// toStatus turns errdefs errors into RPC codes.
func toStatus(ctx context.Context, u ttrpc.Unmarshaler, _ *ttrpc.UnaryServerInfo, method ttrpc.Method) (any, error) {
	reply, err := method(ctx, u)
	if err != nil && len(err.Error()) > api.MaxMessage/2 { // crun's errors can quote a whole command line.
		err = fmt.Errorf("%.4096s", err.Error())
	}
	return reply, errgrpc.ToGRPC(err)
}

// controlListener yields the session's first stream, then blocks until the session ends.
type controlListener struct {
	session *yamux.Session
	first   net.Conn
}

func (l *controlListener) Accept() (net.Conn, error) {
	if conn := l.first; conn != nil {
		l.first = nil
		return conn, nil
	}
	<-l.session.CloseChan()
	return nil, errors.New("the host hung up")
}

func (l *controlListener) Close() error   { return l.session.Close() }
func (l *controlListener) Addr() net.Addr { return l.session.Addr() }

// warn reports on the console a failure that has no caller to go to.
func warn(action string, err error) {
	if err != nil {
		fmt.Fprintf(os.Stderr, "agentbox-agent: %s: %v\n", action, err)
	}
}
