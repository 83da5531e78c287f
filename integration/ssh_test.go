package integration

import (
	"crypto/ed25519"
	"io"
	"net"
	"os/exec"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/agentbox/agentbox/integration/lab"
)

// serveSSH plays a git host: it runs whatever command it is sent, which is the real git's.
func serveSSH(t *testing.T, l net.Listener) {
	_, key, err := ed25519.GenerateKey(nil)
	check(t, err)
	signer, err := ssh.NewSignerFromKey(key)
	check(t, err)
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(signer)
	t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, channels, requests, err := ssh.NewServerConn(conn, config)
			if err != nil {
				continue
			}
			go ssh.DiscardRequests(requests)
			go func() {
				for channel := range channels {
					serveSession(channel)
				}
			}()
		}
	}()
}

func serveSession(offered ssh.NewChannel) {
	session, requests, err := offered.Accept()
	if err != nil {
		return
	}
	defer session.Close()
	for request := range requests {
		var payload struct{ Command string }
		isExec := request.Type == "exec" && ssh.Unmarshal(request.Payload, &payload) == nil
		_ = request.Reply(isExec, nil)
		if !isExec {
			continue
		}
		cmd := exec.Command("git", "shell", "-c", payload.Command)
		cmd.Stdout, cmd.Stderr = session, session.Stderr()
		stdin, _ := cmd.StdinPipe()
		go func() { _, _ = io.Copy(stdin, session); stdin.Close() }()
		_ = cmd.Run()
		_, _ = session.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{uint32(cmd.ProcessState.ExitCode())}))
		return
	}
}

func TestGitOverSSH(t *testing.T) {
	t.Parallel()
	ok, _ := newNames()
	l, err := world.Listen(newSite(t, lab.Public, ok).Addr, 22)
	check(t, err)
	serveSSH(t, l)
	repo := t.TempDir()
	run("git", "init", "--bare", "--initial-branch=main", repo).ok(t)

	b := startTools(t, allow(ok+":22"), "-e", "GIT_SSH_COMMAND=ssh -o StrictHostKeyChecking=no", "-e", "URL=git@"+ok+":"+repo)
	sum := b.sh(`set -e; git clone -q $URL /one; cd /one; head -c 5000000 /dev/urandom > data; git add data
		git -c user.name=a -c user.email=a@b.test commit -qm data; git push -q origin HEAD:main
		git clone -q $URL /two; cmp data /two/data; git rev-parse HEAD`).ok(t)
	run("git", "-C", repo, "rev-parse", "main").prints(t, sum)
	run("git", "-C", repo, "fsck").ok(t)
}
