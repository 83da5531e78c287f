package guest

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentbox/agentbox/agent/api"
)

// slowGuest has a clock that lags, and requests and replies that take time on their way.
func slowGuest(lag *time.Duration, there, back time.Duration) stepFunc {
	return func(r *api.StepClockRequest) (*api.StepClockResponse, error) {
		time.Sleep(there)
		defer time.Sleep(back)
		*lag -= time.Duration(r.Nanos)
		return &api.StepClockResponse{UnixNanos: time.Now().Add(-*lag).UnixNano()}, nil
	}
}

func TestASlowRoundTripNeverMovesTheClockPastTheHosts(t *testing.T) {
	const s = time.Second
	for _, c := range []struct{ lag, there, back, want time.Duration }{
		{lag: 3 * s, back: 2 * s, want: 0},
		{lag: 3 * s, there: 2 * s, want: 2 * s},
		{lag: 0, there: 2 * s, back: s, want: 0},
		{lag: -9 * s, there: 2 * s, want: 0},
		{lag: -9 * s, back: 2 * s, want: -2 * s},
	} {
		synctest.Test(t, func(t *testing.T) {
			lag := c.lag
			if err := syncClock(slowGuest(&lag, c.there, c.back)); err != nil || lag != c.want {
				t.Errorf("%+v: the guest lags by %v, with the error %v", c, lag, err)
			}
		})
	}
}

func TestATimeThatArrivedLateIsCorrected(t *testing.T) {
	for delay, want := range map[time.Duration]time.Duration{20 * time.Millisecond: 20 * time.Millisecond, 5 * time.Second: 0} {
		synctest.Test(t, func(t *testing.T) {
			lag := delay
			syncIfDelayed(time.Now().Add(-delay), slowGuest(&lag, 0, 0))
			if lag != want {
				t.Errorf("after a delay of %v the guest lags by %v, want %v", delay, lag, want)
			}
		})
	}
}
