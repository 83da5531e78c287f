package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"syscall"

	"connectrpc.com/connect"

	"github.com/agentbox/agentbox/internal/fleet"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
)

type statusError struct {
	status int
	text   string
}

func (e statusError) Error() string { return e.text }

var (
	errNoKey   = statusError{http.StatusUnauthorized, "the key is missing or wrong; set E2B_API_KEY to what is in the service's --key-file"}
	errNoToken = statusError{http.StatusUnauthorized, "the call has neither the key, nor this sandbox's own token"}
)

func invalidf(format string, args ...any) error {
	return statusError{http.StatusBadRequest, fmt.Sprintf(format, args...)}
}

// unserved is the error for what E2B has and agentbox has not.
func unserved(what, instead string) error {
	return statusError{http.StatusNotImplemented, "agentbox does not serve " + what + "; " + instead}
}

// kinds has the status and the Connect code of each kind of error. The first that matches counts.
var kinds = []struct {
	status int
	code   connect.Code
	causes []error
}{
	// The SDK takes these for a sandbox that is not running.
	{http.StatusBadGateway, connect.CodeUnavailable, []error{fleet.ErrNotRunning, control.ErrNotRunning, inside.ErrInterrupted}},
	{http.StatusNotFound, connect.CodeNotFound, []error{fleet.ErrNotFound}},
	{http.StatusBadRequest, connect.CodeInvalidArgument, []error{fleet.ErrInvalid}},
	{http.StatusConflict, connect.CodeFailedPrecondition, []error{fleet.ErrConflict}},
	{http.StatusTooManyRequests, connect.CodeResourceExhausted, []error{fleet.ErrFull}},
	{http.StatusGatewayTimeout, connect.CodeDeadlineExceeded, []error{context.DeadlineExceeded}},
	{http.StatusUnauthorized, connect.CodeUnauthenticated, nil},
	{http.StatusNotImplemented, connect.CodeUnimplemented, nil},
}

// errnos are for a failure of the very file or command that a call names.
var errnos = map[syscall.Errno]struct {
	status int
	code   connect.Code
}{
	syscall.ENOENT:       {http.StatusNotFound, connect.CodeNotFound},
	syscall.ESRCH:        {http.StatusNotFound, connect.CodeNotFound},
	syscall.EEXIST:       {http.StatusConflict, connect.CodeAlreadyExists},
	syscall.ENOTEMPTY:    {http.StatusConflict, connect.CodeFailedPrecondition},
	syscall.EACCES:       {http.StatusForbidden, connect.CodePermissionDenied},
	syscall.EPERM:        {http.StatusForbidden, connect.CodePermissionDenied},
	syscall.EROFS:        {http.StatusForbidden, connect.CodePermissionDenied},
	syscall.ENOSPC:       {http.StatusInsufficientStorage, connect.CodeInternal},
	syscall.EDQUOT:       {http.StatusInsufficientStorage, connect.CodeInternal},
	syscall.ENOSYS:       {http.StatusNotImplemented, connect.CodeUnimplemented},
	syscall.EINVAL:       {http.StatusBadRequest, connect.CodeInvalidArgument},
	syscall.EISDIR:       {http.StatusBadRequest, connect.CodeInvalidArgument},
	syscall.ENOTDIR:      {http.StatusBadRequest, connect.CodeInvalidArgument},
	syscall.ELOOP:        {http.StatusBadRequest, connect.CodeInvalidArgument},
	syscall.EXDEV:        {http.StatusBadRequest, connect.CodeInvalidArgument},
	syscall.E2BIG:        {http.StatusBadRequest, connect.CodeInvalidArgument},
	syscall.ENAMETOOLONG: {http.StatusBadRequest, connect.CodeInvalidArgument},
}

func classify(err error) (int, connect.Code) {
	if failure, ok := errors.AsType[*inside.Error](err); ok {
		if kind, ok := errnos[failure.Errno]; ok {
			return kind.status, kind.code
		}
	}
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return http.StatusRequestEntityTooLarge, connect.CodeInvalidArgument
	}
	own, hasStatus := errors.AsType[statusError](err)
	for _, kind := range kinds {
		for _, cause := range kind.causes {
			if errors.Is(err, cause) {
				return kind.status, kind.code
			}
		}
		if own.status == kind.status {
			return kind.status, kind.code
		}
	}
	if hasStatus {
		return own.status, connect.CodeUnknown
	}
	return http.StatusInternalServerError, connect.CodeInternal
}

func toConnect(err error) error {
	if err == nil {
		return nil
	}
	_, code := classify(err)
	return connect.NewError(code, errors.New(strings.ToValidUTF8(err.Error(), "")))
}

// problem is the body of an error.
type problem struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func problemOf(err error) *problem {
	status, _ := classify(err)
	return &problem{status, err.Error()}
}

// writeError answers in the protocol of the call.
func writeError(w http.ResponseWriter, r *http.Request, err error) {
	if strings.HasPrefix(r.URL.Path, "/process.") || strings.HasPrefix(r.URL.Path, "/filesystem.") {
		_ = connect.NewErrorWriter().Write(w, r, toConnect(err)) // The client may have gone.
		return
	}
	p := problemOf(err)
	_ = writeJSON(w, p.Code, p)
}

// writeJSON returns nil, for a handler to return.
func writeJSON(w http.ResponseWriter, status int, body any) error {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have gone.
	return nil
}

func noContent(w http.ResponseWriter, err error) error {
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

// handler returns an error only if it has written nothing.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		writeError(w, r, err)
	}
}

func refuse(err error) handler { return func(http.ResponseWriter, *http.Request) error { return err } }

var unknownCall = handler(func(_ http.ResponseWriter, r *http.Request) error {
	return unserved(fmt.Sprintf("%.20s %.200s", r.Method, r.URL.EscapedPath()), "docs/api.md lists what it does")
})
