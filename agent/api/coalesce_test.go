package api

import (
	"bytes"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/yamux"
)

type countedConn struct {
	net.Conn
	writes atomic.Int32
}

func (c *countedConn) Write(b []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(b)
}

func TestEachSmallFrameIsOneWrite(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ours, theirs := net.Pipe()
	port := &countedConn{Conn: ours}
	client, err := yamux.Client(WholeFrames(port), SessionConfig())
	check(err)
	defer client.Close()
	server, err := yamux.Server(theirs, SessionConfig())
	check(err)
	defer server.Close()
	from, err := client.OpenStream()
	check(err)
	to, err := server.AcceptStream()
	check(err)

	likeAHeader := []byte{0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 5}
	for _, c := range []struct {
		body   []byte
		writes int32
	}{{[]byte("a"), 1}, {likeAHeader, 1}, {make([]byte, 100_000), 2}, {likeAHeader, 1}} {
		before, got := port.writes.Load(), make([]byte, len(c.body))
		_, err = from.Write(c.body)
		check(err)
		_, err = io.ReadFull(to, got)
		check(err)
		if writes := port.writes.Load() - before; !bytes.Equal(got, c.body) || writes != c.writes {
			t.Errorf("%d bytes took %d writes, and arrived as %.20q", len(c.body), writes, got)
		}
	}
}
