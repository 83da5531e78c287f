package shim

import (
	"io"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestAnExitWaitsForTheClientToReadButNotForEver(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	path := t.TempDir() + "/stdout"
	check(unix.Mkfifo(path, 0o600))
	client, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	check(err)
	defer client.Close()
	s, err := openStdio(t.Context(), stdioPaths{stdout: path}, "default", "box")
	check(err)
	defer s.close()
	_, err = io.WriteString(s.Stdout, "last")
	check(err)
	s.awaitRead(time.Millisecond)

	done := make(chan struct{})
	go func() { s.awaitRead(time.Hour); close(done) }()
	select {
	case <-done:
		t.Fatal("it did not wait for the client")
	case <-time.After(100 * time.Millisecond):
	}
	_, err = io.ReadFull(client, make([]byte, len("last")))
	check(err)
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Fatal("it still waits, though the client has read everything")
	}
}
