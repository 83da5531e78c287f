package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/network/ask"
)

// Server answers on a sandbox's socket.
type Server struct {
	listener *net.UnixListener
	stop     context.CancelFunc
	workers  sync.WaitGroup
}

// Serve makes the socket, and answers on it until the server is closed.
func Serve(socket Socket, sandbox Sandbox) (*Server, error) {
	listener, err := listen(socket)
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{listener: listener, stop: stop}
	s.workers.Go(func() {
		for {
			conn, err := listener.AcceptUnix()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(100 * time.Millisecond) // Out of descriptors, which a revocation may be about to cure.
			case !fromOwner(conn):
				conn.Close()
			default:
				s.workers.Go(func() { answer(ctx, conn, sandbox) })
			}
		}
	})
	return s, nil
}

func listen(socket Socket) (*net.UnixListener, error) {
	path := string(socket)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), socket.RemoveIfStale()); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}

// fromOwner covers the moment before the socket has its mode.
func fromOwner(conn *net.UnixConn) (ok bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	err = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		ok = err == nil && int(peer.Uid) == os.Geteuid()
	})
	return ok && err == nil
}

func answer(ctx context.Context, conn *net.UnixConn, sandbox Sandbox) {
	defer conn.Close()
	// Deadlines fail only on a closed connection. If the caller has gone, there is nobody to tell of an error.
	send := func(out reply) {
		_ = conn.SetWriteDeadline(time.Now().Add(patience))
		_ = json.NewEncoder(conn).Encode(out)
	}
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	defer context.AfterFunc(ctx, func() { _ = conn.CloseRead() })()
	var r request
	var out reply
	decoder := json.NewDecoder(io.LimitReader(conn, maxRequest))
	err := decoder.Decode(&r)
	if err == nil && (answerPorts(ctx, r, conn, sandbox, send) || answerPrograms(ctx, r, conn, decoder.Buffered(), sandbox, send)) {
		return
	}
	if err == nil {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		_ = conn.SetReadDeadline(time.Time{})
		go func() { _, _ = io.Copy(io.Discard, conn); cancel() }()
		out, err = perform(ctx, r, sandbox, send)
	}
	if err != nil {
		out.Error = err.Error()
	}
	send(out)
}

func perform(ctx context.Context, r request, sandbox Sandbox, send func(reply)) (out reply, err error) {
	known := r.Operation
	if r.Version != version {
		known = ""
	}
	switch known {
	case opStatus:
		out.Status = sandbox.Status()
	case opFlush:
		out.Status, err = sandbox.Status(), sandbox.Flush()
	case opApply:
		err = sandbox.Apply(r.Change)
	case opSeal:
		err = sandbox.Seal()
	case opSuspend:
		err = sandbox.Suspend(ctx)
	case opResume:
		err = sandbox.Resume(ctx)
	case opSave:
		out.Saved, err = sandbox.Save(ctx, r.Name, func(p Progress) { send(reply{Progress: &p}) })
	case opPending:
		out.Pending = sandbox.Pending()
	case opAnswer:
		err = sandbox.Answer(r.Name, r.Answer)
	case opAttach:
		sandbox.Attach(ctx, func(all []ask.Pending) { send(reply{Pending: all}) })
	default:
		err = fmt.Errorf("the sandbox was started by a release of agentbox that lacks %q at version %d; restart the container", r.Operation, r.Version)
	}
	return out, err
}

// Close removes the socket, and waits for the requests that are being answered.
func (s *Server) Close() {
	s.listener.Close()
	s.stop()
	s.workers.Wait()
}
