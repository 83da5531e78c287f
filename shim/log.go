package shim

import (
	"io"

	"github.com/containerd/log"
	"golang.org/x/time/rate"
)

// limitLog keeps the shim from flooding containerd's log. A guest can make libraries log at will:
// ttrpc, for one, complains of every frame that it did not expect.
func limitLog() {
	logger := log.L.Logger
	logger.SetOutput(limitedWriter{logger.Out, rate.NewLimiter(10, 1000)})
}

// limitedWriter drops writes beyond a rate.
type limitedWriter struct {
	io.Writer
	limit *rate.Limiter
}

func (w limitedWriter) Write(b []byte) (int, error) {
	if !w.limit.Allow() {
		return len(b), nil
	}
	return w.Writer.Write(b)
}
