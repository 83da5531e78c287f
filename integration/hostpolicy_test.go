package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

func TestPolicyAndSecretsHoldBehindAProxy(t *testing.T) {
	t.Parallel()
	ok, no := newNames()
	k := newKey(t, ok)
	origin := serveSite(t, k.greet) // Only the proxy knows where the names lead.
	proxy := serveSite(t, func(w http.ResponseWriter, r *http.Request) {
		var server net.Conn
		if r.Method != http.MethodConnect || world.Do(func() (err error) { server, err = net.Dial("tcp", origin.Addr.String()+":443"); return err }) != nil {
			fmt.Fprintln(w, "proxied", r.RequestURI)
			return
		}
		defer server.Close()
		client, _, _ := http.NewResponseController(w).Hijack()
		defer client.Close()
		fmt.Fprint(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(client, server) }()
		_, _ = io.Copy(server, client)
	})
	config := configWith(t, fmt.Sprintf("[network]\nproxy = 'http://%s:9999'\n[secrets.%s]\nfile = '/etc/agentbox/secrets/%[2]s'\nhosts = %q\nenv = 'TOKEN'", proxy.Addr, k.name, ok))

	script := fmt.Sprintf("env | grep -i _proxy; curl -fsS %s https://%s http://%[2]s/a; curl -fs https://%s || echo denied", withToken, ok, no)
	runOnHost(t, config, script, allow(ok), k.flag()).prints(t, "welcome\nproxied http://"+ok+"/a\ndenied")
	if got := fmt.Sprint(proxy.Requests()); got != "["+ok+":443 "+ok+"/a]" {
		t.Errorf("the proxy saw %s", got)
	}
}

func TestProfilesAndLimits(t *testing.T) {
	t.Parallel()
	ok, no := newNames()
	newSite(t, lab.Public, ok)
	elsewhere := newSite(t, lab.Public, no)
	config := configWith(t, fmt.Sprintf("[limits]\negress = %q\nmax_memory = '1Gi'\n[profiles.team]\negress.allow = %[1]q", ok))
	team := annotate("profile", "team")

	runOnHost(t, config, "curl -fsS https://"+ok, team).prints(t, "hello from "+ok)
	runOnHost(t, config, "true", allow(no)).fails(t, no, "limits.egress")
	runOnHost(t, config, "true", "--memory-limit=2147483648").fails(t, "limits.max_memory")

	// A hosts file leads an allowed name elsewhere, but not under limits. --net-host would bring its own.
	hosts := writeFile(t, t.TempDir()+"/hosts", elsewhere.Addr.String()+" "+ok+"\n")
	peer := startBox(t, lab.Runc)
	misled := func(config string) result {
		return run(ctrRun(lab.Agentbox, "wget -qO- http://"+ok, allow(ok), "--runtime-config-path="+config,
			fmt.Sprintf("--with-ns=network:/proc/%d/ns/net", peer.pid()), "--mount=type=bind,dst=/etc/hosts,options=rbind:ro,src="+hosts)...)
	}
	misled(config).fails(t, "Connection refused")
	untouched(t, elsewhere)
	misled(configWith(t, "")).ok(t)
	if elsewhere.Connections() != 1 {
		t.Error("without limits, the hosts file had no effect")
	}
}

func TestIngressList(t *testing.T) {
	t.Parallel()
	const serve = "echo served > /tmp/index.html; httpd -p 8001 -h /tmp; httpd -p 8002 -h /tmp; "
	b := startScript(t, lab.Agentbox, lab.Busybox, serve+idle, annotate("ingress", "8002"))
	eventually(t, "served", "curl", "-fsS", "http://"+b.address()+":8002")
	run("curl", "-fsS", "http://"+b.address()+":8001").exits(t, 7)
}

func TestLocalhostOfASharedNamespace(t *testing.T) {
	t.Parallel()
	const serve = "echo served > /tmp/index.html; httpd -p 127.0.0.1:5432 -h /tmp; httpd -p 127.0.0.1:5433 -h /tmp; "
	peer := startScript(t, lab.Runc, lab.Busybox, serve+idle)
	rule := annotate("egress.allow-private", "localhost:5432")
	b := startTools(t, "--network=container:"+peer.name, rule)
	eventually(t, "served", b.exec("curl -fsS localhost:5432")...)
	b.refused("localhost:5433")
	run(nerdctlRun(lab.Agentbox, "true", "--network=host", rule)...).fails(t, "the host's own loopback")
}

func TestUDPRule(t *testing.T) {
	t.Parallel()
	ok, _ := newNames()
	addr := newSite(t, lab.Public, ok).Addr
	for _, port := range []uint16{123, 124} {
		var server *net.UDPConn
		check(t, world.Do(func() (err error) {
			server, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
			return err
		}))
		t.Cleanup(func() { server.Close() })
		go func() {
			if _, peer, err := server.ReadFrom(make([]byte, 100)); err == nil {
				_, _ = server.WriteTo([]byte("noon"), peer)
			}
		}()
	}
	b := startClients(t, allow("udp://"+ok+":123"))
	const ask = `python3 -c "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.connect(('%s', %d)); s.send(b'time?'); print(s.recv(9).decode())"`
	b.sh(fmt.Sprintf(ask, ok, 123)).prints(t, "noon")
	b.sh(fmt.Sprintf(ask, ok, 124)).fails(t, "Connection refused")
}
