package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/network/gateway/names"
	"github.com/agentbox/agentbox/internal/network/gateway/netstack"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/policy"
)

// patience bounds every wait, so that a test fails rather than hangs.
const patience = 30 * time.Second

// lifetime bounds a whole connection or request of the guest's. Under the race detector, the largest take seconds of CPU time.
const lifetime = 5 * time.Minute

// The lab's addresses. ok.test and no.test share a server.
const (
	guestIP      = "10.0.0.2"
	guestIP6     = "fd00::2"
	nameserverIP = "10.0.0.53"
	privateIP    = "10.0.0.7"
	serverIP     = "203.0.113.7"
	otherIP      = "203.0.113.8"
	serverIP6    = "2001:db8::7"
)

// TestMain gives an ordinary user the right to make network namespaces.
func TestMain(m *testing.M) {
	if os.Geteuid() == 0 {
		os.Exit(m.Run())
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
	}
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "run the tests in a user namespace:", err)
		os.Exit(1)
	}
}

// lab is a gateway between a guest, played by a second TCP/IP stack, and a
// network namespace that holds mock servers and has no route out.
type lab struct {
	t testing.TB
	*Gateway
	namespace *os.File
	guest     *netstack.Stack
	datagrams chan datagram // to the guest

	mu          sync.Mutex
	zone        map[string][]string // records by name, as "TYPE DATA"
	queried     []string
	events      []Event
	guestServer func(*netstack.Attempt)
	asker       func(context.Context, policy.Question) (bool, error)
	loopback    func(netip.AddrPort) (net.Conn, error)
}

type datagram struct {
	from, to netip.AddrPort
	payload  []byte
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newPolicy(config string, annotations ...string) *policy.Policy {
	return newPolicyFor(policy.Sandbox{}, config, annotations...)
}

func newPolicyFor(sandbox policy.Sandbox, config string, annotations ...string) *policy.Policy {
	sandbox.Annotations = map[string]string{}
	for _, a := range annotations {
		key, value, _ := strings.Cut(a, "=")
		sandbox.Annotations[policy.AnnotationPrefix+key] = value
	}
	return must(policy.New(must(policy.ParseConfig("config.toml", []byte(config))), sandbox))
}

func newLab(t testing.TB, annotations ...string) *lab {
	return newLabWith(t, Config{Policy: newPolicy("", annotations...)})
}

func newLabWith(t testing.TB, cfg Config) *lab {
	l := &lab{t: t, datagrams: make(chan datagram, 16), zone: map[string][]string{
		"ok.test.":      {"A " + serverIP, "AAAA " + serverIP6, "HTTPS 1 . alpn=h2", "TXT hello"},
		"a.ok.test.":    {"A " + serverIP},
		"no.test.":      {"A " + serverIP},
		"other.test.":   {"A " + otherIP},
		"db.corp.test.": {"A " + privateIP},
	}}
	l.makeNamespace()
	l.serveDNS()

	ours, theirs := socketPair()
	cfg.NIC, cfg.InNamespace = ours, l.inNamespace
	// A mock on a busy machine may take any time.
	cfg.connectGrace, cfg.answerGrace = cmp.Or(cfg.connectGrace, patience), cmp.Or(cfg.answerGrace, patience)
	cfg.DialGuestLoopback = func(_ context.Context, to netip.AddrPort) (net.Conn, error) {
		return locked(l, &l.loopback)(to)
	}
	cfg.Ask = func(ctx context.Context, q policy.Question) (bool, error) { return locked(l, &l.asker)(ctx, q) }
	cfg.Observe = func(e Event) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.events = append(l.events, e)
	}
	cfg.CA, cfg.Secrets = must(secret.NewCA(nil)), must(secret.NewVault(nil, cfg.Policy.Secrets()))
	cfg.Host = &localHost{network: cfg.Network, inContainer: l.inNamespace, own: namespace{enter: l.inNamespace, network: func() *network {
		return &network{resolv: names.ParseResolvConf([]byte("nameserver " + nameserverIP))}
	}}}
	l.Gateway = must(New(cfg))
	l.configure("", guestIP)

	l.guest = must(netstack.New(netstack.Config{
		Link: theirs, MTU: MTU, PeerMAC: GuestMAC, MaxConns: 1 << 14,
		HandleTCP: func(a *netstack.Attempt) { locked(l, &l.guestServer)(a) },
		HandleUDP: func(from, to netip.AddrPort, payload []byte) bool {
			l.datagrams <- datagram{from, to, payload}
			return true
		},
	}))
	var running sync.WaitGroup
	running.Go(func() { _ = l.guest.Run(context.Background()) })
	t.Cleanup(func() {
		if err := l.Close(); err != nil {
			t.Error(err)
		}
		running.Wait()
	})
	return l
}

func locked[T any](l *lab, field *T) T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return *field
}

func set[T any](l *lab, field *T, value T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	*field = value
}

func (l *lab) configure(hosts string, addrs ...string) {
	n := Network{Hosts: []byte(hosts), ResolvConf: []byte("search corp.test\nnameserver " + nameserverIP)}
	for _, addr := range addrs {
		n.Addresses = append(n.Addresses, netip.MustParsePrefix(addr+"/24"))
	}
	l.SetNetwork(n)
}

func socketPair() (a, b net.Conn) {
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	conn := func(fd int) net.Conn {
		f := os.NewFile(uintptr(fd), "socket")
		defer f.Close()
		return must(net.FileConn(f))
	}
	return conn(fds[0]), conn(fds[1])
}

// onSpareThread runs f on a thread that ends with it, and so may be changed.
func onSpareThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // the main thread never ends
			defer runtime.UnlockOSThread()
			result <- onSpareThread(f)
			return
		}
		result <- f()
	}()
	return <-result
}

func (l *lab) makeNamespace() {
	err := onSpareThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		l.namespace = must(os.Open("/proc/thread-self/ns/net"))
		lo := must(netlink.LinkByName("lo"))
		for _, addr := range []string{"10.0.0.1/24", "203.0.113.1/24", guestIP6 + "/128", serverIP6 + "/128"} {
			a := must(netlink.ParseAddr(addr))
			a.Flags = unix.IFA_F_NODAD
			if err := netlink.AddrAdd(lo, a); err != nil {
				return err
			}
		}
		if err := netlink.LinkSetUp(lo); err != nil {
			return err
		}
		return errors.Join(awaitLocalRoute(guestIP6), awaitLocalRoute(serverIP6))
	})
	if err != nil {
		l.t.Fatalf("make a network namespace: %v", err)
	}
	l.t.Cleanup(func() { _ = l.namespace.Close() })
}

// awaitLocalRoute waits until an IPv6 address can be reached. The kernel adds its route in the background.
func awaitLocalRoute(addr string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	poll(ctx, func() bool {
		routes, _ := netlink.RouteGet(net.ParseIP(addr))
		return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
	})
	return ctx.Err()
}

func (l *lab) inNamespace(f func() error) error {
	return onSpareThread(func() error {
		if err := unix.Setns(int(l.namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return f()
	})
}

// inside returns what open makes in the lab's namespace.
func inside[T any](l *lab, open func() (T, error)) (v T, err error) {
	err = l.inNamespace(func() error {
		v, err = open()
		return err
	})
	return v, err
}

func (l *lab) listen(addr string) net.Listener {
	listener := must(inside(l, func() (net.Listener, error) { return net.Listen("tcp", addr) }))
	l.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (l *lab) listenUDP(addr string) net.PacketConn {
	socket := must(inside(l, func() (net.PacketConn, error) { return net.ListenPacket("udp", addr) }))
	l.t.Cleanup(func() { _ = socket.Close() })
	return socket
}

func (l *lab) serveDNS() {
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		l.mu.Lock()
		defer l.mu.Unlock()
		q, reply := query.Question[0], new(dns.Msg).SetReply(query)
		l.queried = append(l.queried, q.Name)
		if l.zone[q.Name] == nil {
			reply.Rcode = dns.RcodeNameError
		}
		for _, record := range l.zone[q.Name] {
			if rr := must(dns.NewRR(q.Name + " 1 " + record)); rr.Header().Rrtype == q.Qtype {
				reply.Answer = append(reply.Answer, rr)
			}
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	})
	for _, server := range []*dns.Server{{PacketConn: l.listenUDP(nameserverIP + ":53")}, {Listener: l.listen(nameserverIP + ":53")}} {
		server.Handler = handler
		go func() { _ = server.ActivateAndServe() }()
	}
}

func (l *lab) setZone(name string, records ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.zone[name] = records
}

// wantEvent checks that some event's description has all the parts.
func (l *lab) wantEvent(parts ...string) {
	l.t.Helper()
	if !l.hasEvent(parts) {
		l.t.Errorf("no event with %q among %v", parts, locked(l, &l.events))
	}
}

// awaitEvent is wantEvent for an event that may follow the guest's last byte.
func (l *lab) awaitEvent(parts ...string) {
	l.t.Helper()
	for end := time.Now().Add(patience); !l.hasEvent(parts) && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
	l.wantEvent(parts...)
}

func (l *lab) hasEvent(parts []string) bool {
	return slices.ContainsFunc(locked(l, &l.events), func(e Event) bool {
		return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(e.String(), part) })
	})
}
