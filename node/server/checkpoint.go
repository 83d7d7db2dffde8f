package server

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// A Checkpointer saves the state of running containers. Package pod/criruntime has one.
type Checkpointer interface {
	// CheckpointContainer writes an archive of a container, which goes on running, and
	// returns its path. A timeout of zero means the runtime's default. The error wraps
	// [nodekit.ErrNotRunning] if the container does not run. It is called concurrently.
	CheckpointContainer(ctx context.Context, pod nodekit.PodRef, container string, timeout time.Duration) (path string, err error)
}

func (s *Server) serveCheckpoint(w http.ResponseWriter, r *http.Request) {
	snapshot, err := s.targetPod(r)
	if err != nil {
		writeError(w, err)
		return
	}
	pod, container := snapshot.Pod, r.PathValue("container")
	if _, ok := podspec.Find(pod, container); !ok {
		writeError(w, notFound("container %s does not exist", container))
		return
	}
	timeout, ok := parseCheckpointTimeout(r.URL.Query())
	if !ok {
		writeError(w, notFound("cannot parse value of timeout parameter")) // the kubelet's code
		return
	}
	path, err := s.opts.Checkpointer.CheckpointContainer(r.Context(), refOf(pod), container, timeout)
	if errors.Is(err, nodekit.ErrNotRunning) {
		err = fmt.Errorf("container %s not found", container)
	}
	if err != nil {
		writeError(w, fmt.Errorf("checkpointing of %s/%s/%s failed (%w)", pod.Namespace, pod.Name, container, err))
		return
	}
	writeJSON(w, map[string][]string{"items": {path}})
}

// parseCheckpointTimeout reads a number of seconds. Of several, the last counts.
func parseCheckpointTimeout(query url.Values) (timeout time.Duration, ok bool) {
	values := query["timeout"]
	if len(values) == 0 {
		return 0, true
	}
	seconds, err := strconv.ParseUint(values[len(values)-1], 10, 32)
	return time.Duration(seconds) * time.Second, err == nil
}
