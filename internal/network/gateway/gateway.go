// Package gateway is a sandbox's only way to a network.
//
// The guest's network card ends in a TCP/IP stack in this process, so no packet
// of the guest's is ever forwarded. The gateway answers its DNS queries, asks the
// policy about each connection, and makes the allowed ones again from inside the
// container's network namespace. In the other direction it opens, in that
// namespace, the ports on which the guest listens.
package gateway

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/agentbox/agentbox/internal/network/gateway/inspect"
	"github.com/agentbox/agentbox/internal/network/gateway/names"
	"github.com/agentbox/agentbox/internal/network/gateway/netstack"
	"github.com/agentbox/agentbox/internal/network/gateway/recent"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/policy"
)

// MTU is the MTU that the guest's card must have.
const MTU = 65520

// GuestMAC is the hardware address that the guest's card must have.
var GuestMAC = net.HardwareAddr{0x02, 0x61, 0x62, 0x6f, 0x78, 0x02}

// What a guest can make the gateway hold at once. Each direction has its own
// share, so that a flood of one does not stop the other.
const (
	maxOutbound  = 1024
	maxInbound   = 1024
	maxRequests  = 1024
	maxExchanges = 512
	maxQueries   = 256
	maxListeners = 256
	maxLingering = 1024
)

// Config is what a [Gateway] needs.
type Config struct {
	Policy *policy.Policy
	// Network is the host's [network] table.
	Network policy.NetworkConfig
	// CA and Secrets are required if the policy intercepts TLS.
	CA      *secret.CA
	Secrets *secret.Vault
	// NIC carries the guest's Ethernet frames, each after its length as four
	// big-endian bytes. The gateway closes it, even if New fails.
	NIC net.Conn
	// InNamespace runs a function on a thread in the container's network
	// namespace. It is called concurrently.
	InNamespace func(func() error) error
	// HostNetwork says that this namespace is the host's, whose addresses the
	// guest does not share. The policy must have been told the same.
	HostNetwork bool
	// DialGuestLoopback connects to the guest's own loopback, which its card
	// cannot reach. The connection must have a CloseWrite method, and ctx
	// governs only the dialling.
	DialGuestLoopback func(ctx context.Context, to netip.AddrPort) (net.Conn, error)
	// Wake, if set, is called before anything from outside is passed to the guest,
	// and returns once the guest is running.
	Wake func(context.Context) error
	// Observe is told of every decision. It is called concurrently, as often as
	// the guest likes, and must not block for long.
	Observe func(Event)
	// Ask, if set, waits for a person's answer. An error says why the request is
	// denied. Otherwise it is allowed this once, or else is to be judged again.
	Ask func(context.Context, policy.Question) (once bool, err error)
	// Host, if set, replaces that of [NewLocalHost].
	Host Host
	// Roots, if set, replaces what [Config.ReadRoots] would read.
	Roots []byte

	connectGrace, answerGrace, handshakeDelay time.Duration // replace the constants, in tests
}

// Gateway is the network of one sandbox. It is safe for concurrent use.
type Gateway struct {
	cfg          Config
	container    namespace
	host         Host
	stack        *netstack.Stack
	policy       atomic.Pointer[policy.Policy]
	network      atomic.Pointer[network]
	answers      *names.Answers
	hostAnswers  *names.Answers // those of answers that the host's own resolver gave
	standIns     standIns
	node         nodeAddrs
	grants       grants
	exchanges    exchanges
	ingress      *ingress
	roots        func() *x509.CertPool // for verifying servers
	certificates recent.Map[string, *tls.Certificate]

	outbound, requests, queries, lingering limit

	used       atomic.Bool // since InUse last looked
	deliveries deliveries
	held       inspect.Budget // of the bodies that rules read

	draining      context.Context // ends when Drain is called
	startDraining context.CancelFunc

	ctx   context.Context // ends when the gateway is closed
	stop  context.CancelFunc
	tasks sync.WaitGroup // every goroutine that the stack does not own
	err   error          // why the link failed; valid once tasks are done
}

// New starts a gateway. No name resolves until [Gateway.SetNetwork] is called.
func New(cfg Config) (*Gateway, error) {
	if cfg.NIC == nil {
		return nil, errors.New("start the gateway: NIC is required")
	}
	g := &Gateway{
		cfg:          cfg,
		host:         cfg.Host,
		answers:      names.NewAnswers(),
		hostAnswers:  names.NewAnswers(),
		standIns:     standIns{names: recent.Map[netip.Addr, policy.Name]{Size: maxStandIns}},
		grants:       grants{active: map[*grant]struct{}{}},
		exchanges:    exchanges{open: map[exchangeKey]*exchange{}, limit: make(limit, maxExchanges)},
		certificates: recent.Map[string, *tls.Certificate]{Size: maxCertificates},
		outbound:     make(limit, maxOutbound),
		requests:     make(limit, maxRequests),
		queries:      make(limit, maxQueries),
		lingering:    make(limit, maxLingering),
	}
	if err := g.init(); err != nil {
		_ = cfg.NIC.Close()
		return nil, fmt.Errorf("start the gateway: %w", err)
	}
	g.ctx, g.stop = context.WithCancel(context.Background())
	g.draining, g.startDraining = context.WithCancel(context.Background())
	g.tasks.Go(func() { g.err = g.stack.Run(g.ctx) })
	return g, nil
}

// Validate reports a required field that is missing.
func (cfg Config) Validate() error {
	if cfg.NIC == nil || cfg.Policy == nil || cfg.InNamespace == nil || cfg.DialGuestLoopback == nil || cfg.Observe == nil {
		return errors.New("the NIC, Policy, InNamespace, DialGuestLoopback and Observe fields are required")
	}
	if cfg.Policy.InterceptsTLS() && (cfg.CA == nil || cfg.Secrets == nil) {
		return errors.New("the policy intercepts TLS, so the CA and Secrets fields are required")
	}
	return nil
}

func (g *Gateway) init() error {
	if err := g.cfg.Validate(); err != nil {
		return err
	}
	roots, err := g.cfg.ReadRoots()
	if err != nil {
		return err
	}
	g.roots = sync.OnceValue(func() *x509.CertPool { return parseRoots(roots) })
	if g.host == nil {
		g.host = NewLocalHost(g.cfg)
	}
	g.policy.Store(g.cfg.Policy)
	g.network.Store(&network{})
	g.container = namespace{enter: g.cfg.InNamespace, network: g.network.Load}
	g.ingress = newIngress(g)
	g.stack, err = netstack.New(netstack.Config{
		Link:      g.cfg.NIC,
		MTU:       MTU,
		PeerMAC:   GuestMAC,
		MaxConns:  2 * (maxOutbound + maxInbound),
		HandleTCP: g.handleTCP,
		HandleUDP: g.handleUDP,
	})
	return err
}

// Close resets every connection, closes every port and the NIC, and waits for
// the gateway's goroutines. It reports a NIC that failed other than by being
// closed. It may be called more than once.
func (g *Gateway) Close() error {
	g.stop()
	g.ingress.close()
	g.tasks.Wait()
	for _, expected := range []error{context.Canceled, io.EOF, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(g.err, expected) {
			return nil
		}
	}
	return fmt.Errorf("the guest's network card: %w", g.err)
}

// Replug replaces the NIC, and keeps the connections.
func (g *Gateway) Replug(nic net.Conn) { g.stack.Replug(nic) }

// InUse reports whether a connection is open, or the guest has had any traffic
// that the policy allowed since the last call.
func (g *Gateway) InUse() bool {
	return g.used.Swap(false) || len(g.outbound)+len(g.ingress.conns) > 0
}

// limit is a counting semaphore that never waits.
type limit chan struct{}

func (l limit) acquire() bool {
	select {
	case l <- struct{}{}:
		return true
	default:
		return false
	}
}

func (l limit) release() { <-l }

// exceeded refuses one more of what l counts.
func (l limit) exceeded(r policy.Request, what string) ruling {
	return refusal(r, "the sandbox has reached its limit of %d %s", cap(l), what)
}
