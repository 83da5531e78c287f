package jailed

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/internal/network/gateway/netstack"
	"github.com/agentbox/agentbox/internal/network/secret"
	"github.com/agentbox/agentbox/policy"
)

const (
	// patience bounds every wait, so that a test fails rather than hangs.
	patience = time.Minute

	guestIP  = "10.0.0.2"
	serverIP = "10.0.0.7"
	hostKey  = "the key of this host"
)

func TestMain(m *testing.M) {
	Main()
	exitTimeout = patience // The race detector alone delays an exit by a second.
	os.Exit(m.Run())
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// lab is a jailed gateway between a guest, played by a second TCP/IP stack that echoes, and a network
// namespace that has no route out.
type lab struct {
	t testing.TB
	*Gateway
	cfg        gateway.Config
	container  netns.NsHandle
	guest      *netstack.Stack
	link       net.Conn // the guest's first
	public     *secret.CA
	secretFile string
	wakes      atomic.Int64

	mu     sync.Mutex
	events []string
}

func newLab(t testing.TB, config string, annotations ...string) *lab {
	l := prepareLab(t, config, annotations...)
	l.Gateway = must(Start(l.cfg))
	t.Cleanup(func() { _ = l.Close() })
	l.SetNetwork(gateway.Network{Addresses: []netip.Prefix{netip.MustParsePrefix(guestIP + "/24")}, Hosts: []byte(serverIP + " ok.test")})
	select {
	case <-l.Done():
		t.Fatal(l.Err())
	default:
	}
	return l
}

// prepareLab makes all but the gateway.
func prepareLab(t testing.TB, config string, annotations ...string) *lab {
	if os.Geteuid() != 0 {
		t.Skip("a jail needs root")
	}
	l := &lab{t: t, public: must(secret.NewCA(nil)), secretFile: filepath.Join(t.TempDir(), "key")}
	check(os.WriteFile(l.secretFile, []byte("hunter2"), 0o600))
	check(restoringNamespace(func() error {
		l.container = must(netns.New())
		lo := must(netlink.LinkByName("lo"))
		check(netlink.AddrAdd(lo, must(netlink.ParseAddr("10.0.0.1/24"))))
		return netlink.LinkSetUp(lo)
	}))
	t.Cleanup(func() { _ = l.container.Close() })

	for _, name := range []string{"ours", "early", "theirs"} {
		config += fmt.Sprintf("\nsecrets.%s = {file = %q, hosts = ['ok.test']}", name, l.secretFile)
	}
	host, sandbox := must(policy.ParseConfig("config.toml", []byte(config))), policy.Sandbox{Annotations: map[string]string{}}
	for _, a := range annotations {
		key, value, _ := strings.Cut(a, "=")
		sandbox.Annotations[policy.AnnotationPrefix+key] = value
	}
	p := must(policy.New(host, sandbox))
	nic, link := connPair()
	for _, end := range []net.Conn{nic, link} { // for replug
		spare := must(end.(*net.UnixConn).File())
		t.Cleanup(func() { _ = spare.Close() })
	}
	l.cfg = gateway.Config{
		Policy: p, Network: host.Network, NIC: nic, Roots: l.public.PEM(),
		CA: must(secret.NewCA([]byte(hostKey))), Secrets: must(secret.NewVault([]byte(hostKey), p.Secrets())),
		InNamespace: func(f func() error) error {
			_, err := inside(l.container, func() (any, error) { return nil, f() })
			return err
		},
		DialGuestLoopback: func(context.Context, netip.AddrPort) (net.Conn, error) {
			ours, theirs := connPair()
			go echo(theirs)
			return ours, nil
		},
		Wake: func(context.Context) error { l.wakes.Add(1); return nil },
		Observe: func(e gateway.Event) {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.events = append(l.events, e.String())
		},
	}
	l.link = link
	l.startGuest(link)
	return l
}

func (l *lab) startGuest(link net.Conn) {
	l.guest = must(netstack.New(netstack.Config{
		Link: link, MTU: gateway.MTU, PeerMAC: gateway.GuestMAC, MaxConns: 64,
		HandleTCP: func(a *netstack.Attempt) {
			if conn, err := a.Accept(); err == nil {
				echo(conn)
			}
		},
		HandleUDP: func(from, to netip.AddrPort, payload []byte) bool { l.guest.SendUDP(to, from, payload); return true },
	}))
	var running sync.WaitGroup
	running.Go(func() { _ = l.guest.Run(l.t.Context()) })
	l.t.Cleanup(running.Wait)
}

func connPair() (a, b net.Conn) {
	ours, theirs, err := socketPair()
	return ours, must(connOf(theirs, err))
}

// replug gives both ends a new link. A stack ends with its link, so neither may see the old one close.
func (l *lab) replug() {
	nic, link := connPair()
	l.Replug(nic)
	l.guest.Replug(link)
}

// datagramFrame returns what the guest writes to its link to send a datagram.
func datagramFrame(to, payload string) []byte {
	ours, theirs := net.Pipe()
	defer ours.Close()
	stack := must(netstack.New(netstack.Config{Link: theirs, MTU: gateway.MTU, PeerMAC: gateway.GuestMAC}))
	go func() { _ = stack.Run(context.Background()) }() // It ends with its link.
	stack.SendUDP(netip.MustParseAddrPort(guestIP+":1000"), netip.MustParseAddrPort(to), []byte(payload))
	var size uint32
	check(binary.Read(ours, binary.BigEndian, &size))
	return frame(string(must(io.ReadAll(io.LimitReader(ours, int64(size))))))
}

func inside[T any](namespace netns.NsHandle, open func() (T, error)) (v T, err error) {
	err = restoringNamespace(func() error {
		if err := netns.Set(namespace); err != nil {
			return err
		}
		v, err = open()
		return err
	})
	return v, err
}

func (l *lab) listen(addr string) net.Listener {
	listener := must(inside(l.container, func() (net.Listener, error) { return net.Listen("tcp", addr) }))
	l.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (l *lab) serve(addr string, handle func(net.Conn)) {
	listener := l.listen(addr)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go handle(conn)
		}
	}()
}

// connect is a connection by the guest.
func (l *lab) connect(target string) (*netstack.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := l.guest.Dial(ctx, netip.MustParseAddrPort(guestIP+":0"), netip.MustParseAddrPort(target))
	if err == nil {
		_ = conn.SetDeadline(time.Now().Add(patience))
	}
	return conn, err
}

func echo(conn net.Conn) {
	defer conn.Close()
	_, _ = io.Copy(conn, conn)
}

func wantEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	_ = conn.SetDeadline(time.Now().Add(patience))
	must(io.WriteString(conn, "ping"))
	answer := make([]byte, 4)
	if _, err := io.ReadFull(conn, answer); string(answer) != "ping" {
		t.Fatalf("%s: got %q, %v", conn.RemoteAddr(), answer, err)
	}
}

func (l *lab) wantEvent(part string) {
	l.t.Helper()
	l.InUse() // Its reply comes after every event so far.
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.ContainsFunc(l.events, func(e string) bool { return strings.Contains(e, part) }) {
		l.t.Errorf("no event with %q among %q", part, l.events)
	}
}

// gatewayPid returns the pid of this process's one gateway.
func gatewayPid(t testing.TB) int {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/status")) {
		status, _ := os.ReadFile(path)
		if strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", os.Getpid())) && strings.Contains(string(status), processName[:15]) {
			return must(strconv.Atoi(filepath.Base(filepath.Dir(path))))
		}
	}
	t.Fatal("there is no gateway")
	return 0
}
