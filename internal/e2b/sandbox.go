package e2b

import (
	"context"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/agentbox/agentbox/internal/e2b/envd"
	"github.com/agentbox/agentbox/internal/fleet"
)

// Compressing a command's output would cost more than sending it.
var connectOptions = connect.WithHandlerOptions(connect.WithReadMaxBytes(maxMessage), connect.WithCompressMinBytes(maxMessage))

func (s *server) sandboxRoutes() http.Handler {
	mux := http.NewServeMux()
	streaming(mux, envd.Start, start, processKeepalive)
	streaming(mux, envd.Connect, attach, processKeepalive)
	unary(mux, envd.List, listCommands)
	unary(mux, envd.Update, resize)
	unary(mux, envd.SendInput, sendInput)
	unary(mux, envd.SendSignal, sendSignal)
	unary(mux, envd.CloseStdin, closeStdin)

	unary(mux, envd.Stat, stat)
	unary(mux, envd.MakeDir, makeDir)
	unary(mux, envd.Move, move)
	unary(mux, envd.ListDir, listDir)
	unary(mux, envd.Remove, remove)
	streaming(mux, envd.WatchDir, watchDir, watchKeepalive)

	mux.Handle("GET /files", handler(download))
	mux.Handle("POST /files", handler(upload))
	mux.Handle("GET /health", handler(func(w http.ResponseWriter, r *http.Request) error {
		if !session(r.Context()).Socket.Running() {
			return statusError{http.StatusBadGateway, "the sandbox has stopped"}
		}
		return noContent(w, nil)
	}))
	mux.Handle("/", unknownCall)
	return mux
}

func unary[In, Out any](mux *http.ServeMux, procedure string, serve func(context.Context, *fleet.Session, *In) (*Out, error)) {
	mux.Handle(procedure, connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, in *In) (*Out, error) {
		out, err := serve(ctx, session(ctx), in)
		return out, toConnect(err)
	}, connectOptions))
}

// streaming sends keepalives from the first message on, since the SDK takes that for the start.
func streaming[In, Out any](mux *http.ServeMux, procedure string, serve func(context.Context, *fleet.Session, *In, func(*Out) error) error, keepalive func() *Out) {
	mux.Handle(procedure, connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, in *In, stream *connect.ServerStream[Out]) error {
		var mu sync.Mutex
		var timer *time.Timer
		ended := false
		defer func() {
			mu.Lock()
			defer mu.Unlock()
			if ended = true; timer != nil {
				timer.Stop()
			}
		}()
		var send func(*Out) error
		send = func(out *Out) error {
			mu.Lock()
			defer mu.Unlock()
			if ended {
				return nil
			} else if timer == nil {
				timer = time.AfterFunc(keepaliveInterval, func() { _ = send(keepalive()) }) // If the client has gone, ctx ends.
			}
			timer.Reset(keepaliveInterval)
			return stream.Send(out)
		}
		err := serve(ctx, session(ctx), in, send)
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return toConnect(err)
	}, connectOptions))
}
