package server

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/nodekit/nodekit"
)

// maxRunOutput is how much /run keeps of each of a command's streams. containerd keeps as much.
const maxRunOutput = 16 << 20

// serveRun runs a command to its end, and answers with its output.
func (s *Server) serveRun(w http.ResponseWriter, r *http.Request) {
	snapshot, err := s.targetPod(r)
	if err != nil {
		writeError(w, err)
		return
	}
	command := r.URL.Query().Get("cmd")
	request := nodekit.StreamRequest{
		Pod:       refOf(snapshot.Pod),
		Container: r.PathValue("container"),
		Command:   strings.Split(command, " "), // There is no shell, and no quoting.
		Stdout:    true,
		Stderr:    true,
	}
	var stdout, stderr cappedBuffer
	code, err := s.opts.Exec(r.Context(), request, nodekit.Streams{Stdout: &stdout, Stderr: &stderr})
	output := append(stdout, stderr...)
	switch {
	case errors.Is(err, nodekit.ErrNotRunning):
		writeError(w, fmt.Errorf("container not found (%q)", request.Container))
	case err != nil:
		writeError(w, err)
	case code != 0:
		writeError(w, fmt.Errorf("command '%s' exited with %d: %s", command, code, output))
	default:
		w.Header().Set("Content-Type", "application/json") // whatever it is, as the kubelet does
		_, _ = w.Write(output)
	}
}

// A cappedBuffer drops what comes after maxRunOutput.
type cappedBuffer []byte

func (b *cappedBuffer) Write(p []byte) (int, error) {
	room := maxRunOutput - len(*b)
	*b = append(*b, p[:min(len(p), room)]...)
	return len(p), nil
}
