package vmm

import (
	"math"
	"sync"
	"time"
)

// rdtsc reads the CPU's time-stamp counter.
func rdtsc() uint64

// tscKHz is the rate of the host's time-stamp counter, which an emulated guest reads as its own.
var tscKHz = sync.OnceValue(func() int64 {
	startTicks, start := readClocks()
	time.Sleep(5 * time.Millisecond)
	endTicks, end := readClocks()
	return int64(float64(endTicks-startTicks) / end.Sub(start).Seconds() / 1000)
})

// readClocks reads both clocks at as nearly the same instant as several attempts achieve.
func readClocks() (ticks uint64, at time.Time) {
	best := uint64(math.MaxUint64)
	for range 20 {
		before := rdtsc()
		now := time.Now()
		if spread := rdtsc() - before; spread < best {
			best, ticks, at = spread, before+spread/2, now
		}
	}
	return ticks, at
}
