package agent

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// maxSlew is how far ahead the clock may be and still be slowed down, not set back. It is more than the
// kernel ever moves the clock for a file's date (see guest-kernel/host_clock.c), so the two never take turns.
const maxSlew = 4 * time.Second

// setClock is for a guest in which no program has read the clock yet.
func setClock(unixNanos int64) error {
	now := unix.NsecToTimespec(unixNanos)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	return nil
}

// catchUpClock follows a pause. The host's time has aged on its way, so a clock that is a little ahead of it may be right.
func catchUpClock(unixNanos int64) error {
	behind := time.Until(time.Unix(0, unixNanos))
	if isSlewed(behind) {
		return nil
	}
	return adjustClock(behind)
}

// StepClock is relative so that a request which was delayed on its way is still right.
func (a *agent) StepClock(_ context.Context, r *api.StepClockRequest) (*api.StepClockResponse, error) {
	if r.Nanos != 0 {
		if err := adjustClock(stepLeft(r, readClock())); err != nil {
			return nil, err
		}
	}
	return readClock(), nil
}

func readClock() *api.StepClockResponse {
	var monotonic unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &monotonic) // It fails only for an unknown clock.
	return &api.StepClockResponse{MonotonicNanos: monotonic.Nano(), UnixNanos: time.Now().UnixNano()}
}

// stepLeft is the part of a step that neither the kernel, for a file's date, nor another request has made meanwhile.
func stepLeft(r *api.StepClockRequest, now *api.StepClockResponse) time.Duration {
	if r.Since == nil {
		return time.Duration(r.Nanos)
	}
	made := (now.UnixNanos - r.Since.UnixNanos) - (now.MonotonicNanos - r.Since.MonotonicNanos)
	if r.Nanos > 0 {
		return time.Duration(max(r.Nanos-made, 0))
	}
	return time.Duration(min(r.Nanos-made, 0))
}

func adjustClock(by time.Duration) error {
	if _, err := unix.Adjtimex(adjustment(by)); err != nil {
		return fmt.Errorf("adjust the clock: %w", err)
	}
	return nil
}

func isSlewed(by time.Duration) bool { return by < 0 && by >= -maxSlew }

// adjustment sets the clock back only if it is far ahead. Otherwise the files that were just written would be in the future.
func adjustment(by time.Duration) *unix.Timex {
	if isSlewed(by) {
		// As adjtime(3) does: the clock loses half a millisecond each second. This replaces any earlier request.
		return &unix.Timex{Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: by.Microseconds()}
	}
	step := unix.NsecToTimespec(int64(by))
	// Under ADJ_NANO the microsecond field holds nanoseconds.
	return &unix.Timex{Modes: unix.ADJ_SETOFFSET | unix.ADJ_NANO, Time: unix.Timeval{Sec: step.Sec, Usec: step.Nsec}}
}
