package integration

import (
	"fmt"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
)

func TestPortsAreOpenOnlyWhileTheGuestListens(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		b := startBox(t, runtime)
		url := "http://" + b.address() + ":8000/"
		run("curl", "-sS", url).fails(t, "curl: (7)")

		b.sh(`mkdir /tmp/cgi-bin; printf '#!/bin/sh\necho; echo from $REMOTE_ADDR' > /tmp/cgi-bin/who
			chmod +x /tmp/cgi-bin/who; httpd -p 0.0.0.0:8000 -h /tmp`).ok(t)
		eventually(t, "from 10.4.0.1", "curl", "-sS", url+"cgi-bin/who")

		b.sh("kill $(pidof httpd)").ok(t)
		eventually(t, "7", "sh", "-c", "curl -s "+url+"; echo $?")
	})
}

// This is how `kubectl port-forward` connects.
func TestALoopbackServerIsReachableOnlyFromInsideTheNamespace(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		b := startBox(t, runtime)
		b.sh("echo local > /tmp/index.html; httpd -p 127.0.0.1:8000 -h /tmp").ok(t)
		eventually(t, "local", "nsenter", "--net", "--target", strconv.Itoa(b.pid()), "curl", "-sS", "http://127.0.0.1:8000/")
		run("curl", "-sS", "http://"+b.address()+":8000/").fails(t, "curl: (7)")
	})
}

func TestInboundUDP(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		b := startScript(t, runtime, toolsImage(t), "exec socat UDP4-RECVFROM:5300,fork SYSTEM:'tr a-z A-Z'")
		eventually(t, "PING", "sh", "-c", "echo ping | socat -t1 - UDP4:"+b.address()+":5300")
	})
}

func TestRemovingAContainerFreesItsAddressAndPort(t *testing.T) {
	clean := leavesNothing(t)
	b := startScript(t, lab.Agentbox, lab.Busybox, "echo up > /tmp/index.html; exec httpd -f -h /tmp", "-p", "8081:80")
	eventually(t, "up", "curl", "-sS", "http://127.0.0.1:8081/")
	run("nerdctl", "rm", "-f", b.name).ok(t)
	clean()
	if conn, err := net.DialTimeout("tcp", "127.0.0.1:8081", time.Second); err == nil {
		conn.Close()
		t.Error("the port is still open")
	}
}

func TestAPeerThatJoinsLaterIsReachableByName(t *testing.T) {
	t.Parallel()
	peer := "db" + unique()
	b := startBox(t, lab.Agentbox, annotate("egress.allow-private", peer+":8000"))
	startScript(t, lab.Runc, lab.Busybox, "echo rows > /tmp/index.html; exec httpd -f -p 8000 -h /tmp", "--hostname", peer)
	eventually(t, "rows", b.exec(fmt.Sprintf("wget -qO- %s:8000", peer))...)
}
