package sandbox

import (
	"bytes"
	"io"
	"net"
	"testing"

	"github.com/hashicorp/yamux"

	"github.com/agentbox/agentbox/agent/api"
)

// trickle reads a few bytes at a time, so that headers arrive in pieces.
type trickle struct{ net.Conn }

func (c trickle) Read(b []byte) (int, error) { return c.Conn.Read(b[:min(len(b), 7)]) }

func TestAPingEndsTheSessionButDataThatLooksLikeOneDoesNot(t *testing.T) {
	hostEnd, guestEnd := net.Pipe()
	host, _ := yamux.Client(&noPings{ReadWriteCloser: trickle{hostEnd}}, api.SessionConfig())
	guest, _ := yamux.Server(guestEnd, api.SessionConfig())
	defer host.Close()
	defer guest.Close()

	data := bytes.Repeat([]byte{2}, 1000)
	go func() {
		if s, err := guest.Accept(); err == nil {
			_, _ = s.Write(data)
			s.Close()
		}
	}()
	s, err := host.Open()
	if err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(s); err != nil || !bytes.Equal(got, data) {
		t.Fatalf("read %d bytes, %v", len(got), err)
	}
	if _, err := guest.Ping(); err == nil {
		t.Fatal("the host answered a ping")
	}
	<-host.CloseChan()
}
