package server

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/go-logr/logr"
)

// Log is the agent's log, as the server watches and steers it. Package node/logging has one.
type Log interface {
	// Healthy returns an error while the log is blocked. It must not block itself.
	Healthy() error
	// SetVerbosity changes which messages are written, as -v does. It is called concurrently.
	SetVerbosity(level int)
}

// maxVerbosityBytes leaves ample room for a number and white space.
const maxVerbosityBytes = 64

// serveVerbosity sets the log's level to the number in the request's body.
func (s *Server) serveVerbosity(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodPut {
		http.Error(w, "unsupported http method", http.StatusNotAcceptable) // as the kubelet does
		return
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxVerbosityBytes))
	if err != nil {
		http.Error(w, "error reading request body: "+err.Error(), http.StatusBadRequest)
		return
	}
	level, err := strconv.ParseUint(strings.TrimSpace(string(body)), 10, 31)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.opts.Log.SetVerbosity(int(level))
	logr.FromContextOrDiscard(r.Context()).Info("Changed the log's verbosity", "verbosity", level)
	writeText(w, fmt.Sprintf("successfully set klog.logging.verbosity to %d\n", level))
}
