package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

// connect returns a client, and the keeper's end of its connection. Nothing is buffered between them.
func connect(t *testing.T) (*Client, *peer) {
	ours, theirs := net.Pipe()
	t.Cleanup(func() { ours.Close(); theirs.Close() })
	return &Client{control: newPeer(ours)}, newPeer(theirs)
}

func TestALateClientGetsTheLastOutputAndAllThatFollows(t *testing.T) {
	o := newOutput(false)
	var all bytes.Buffer
	for i := range 100_000 {
		fmt.Fprintln(io.MultiWriter(&all, o.writer(stdout)), "line", i)
	}
	client, end := connect(t)
	go func() {
		o.add(end)
		fmt.Fprint(o.writer(stderr), "late")
		o.sayExited(3)
	}()
	var out, errOut strings.Builder
	status, err := client.Wait(&out, &errOut)
	if status != 3 || err != nil || errOut.String() != "late" {
		t.Errorf("got %d, %v and %q", status, err, errOut.String())
	}
	if !strings.HasSuffix(all.String(), out.String()) || out.Len() > maxKept || out.Len() < maxKept/4 {
		t.Errorf("got %d bytes, which should be the last that were written", out.Len())
	}
}

func TestOnlyATerminalIsDetachedForNotReading(t *testing.T) {
	for _, terminal := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			o := newOutput(terminal)
			client, end := connect(t)
			o.add(end)
			go func() {
				fmt.Fprint(o.writer(stdout), "output")
				o.sayExited(0)
			}()
			time.Sleep(2 * stallLimit)
			var out strings.Builder
			if _, err := client.Wait(&out, nil); errors.Is(err, ErrDetached) != terminal || (out.String() == "output") == terminal {
				t.Errorf("terminal %t: got %q, %v", terminal, out.String(), err)
			}
		})
	}
}

type failing struct{ error }

func (f failing) Write([]byte) (int, error) { return 0, f.error }

func TestOutputThatCannotBeWrittenIsAFailure(t *testing.T) {
	o := newOutput(false)
	client, end := connect(t)
	o.add(end)
	go func() {
		fmt.Fprint(o.writer(stdout), "output")
		o.sayExited(0)
	}()
	if _, err := client.Wait(failing{unix.ENOSPC}, nil); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("got %v", err)
	}
}
