package agent

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

func TestTheClockIsSetBackOnlyWhenFarAhead(t *testing.T) {
	const step = unix.ADJ_SETOFFSET | unix.ADJ_NANO
	for by, want := range map[time.Duration]unix.Timex{
		60 * time.Millisecond:         {Modes: step, Time: unix.Timeval{Usec: 60e6}},
		-60 * time.Millisecond:        {Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: -60e3},
		-time.Minute - time.Second/10: {Modes: step, Time: unix.Timeval{Sec: -61, Usec: 9e8}},
	} {
		if got := *adjustment(by); got != want {
			t.Errorf("by %v: got %+v, want %+v", by, got, want)
		}
	}
}

func TestAStepIsNotMadeTwice(t *testing.T) {
	since := &api.StepClockResponse{UnixNanos: 1000, MonotonicNanos: 10}
	for _, c := range []struct{ asked, made, want int64 }{{50, 0, 50}, {50, 30, 20}, {50, 70, 0}, {-50, 0, -50}, {-50, -50, 0}} {
		now := &api.StepClockResponse{UnixNanos: 1500 + c.made, MonotonicNanos: 510}
		if got := stepLeft(&api.StepClockRequest{Nanos: c.asked, Since: since}, now); got != time.Duration(c.want) {
			t.Errorf("asked for %d, of which %d was made: %d is left, want %d", c.asked, c.made, got, c.want)
		}
	}
}
