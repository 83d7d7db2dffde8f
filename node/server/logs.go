package server

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// A LogReader supplies containers' logs. Package pod/logs has one for CRI runtimes.
type LogReader interface {
	// ReadLog writes the output of a container to w, as the options ask. They are
	// valid, and id has settled their Container and Previous. Each write is sent at
	// once, and even an empty one sends the response's header. If the log is gone,
	// the error wraps [fs.ErrNotExist]. It is called concurrently.
	ReadLog(ctx context.Context, id nodekit.ContainerID, opts *v1.PodLogOptions, w io.Writer) error
}

func (s *Server) serveLogs(w http.ResponseWriter, r *http.Request) {
	opts, err := parseLogOptions(renameTail(r.URL.Query()))
	if err != nil {
		writeError(w, err)
		return
	}
	opts.Container = r.PathValue("container")
	snapshot, err := s.targetPod(r)
	if errors.Is(err, errNoPod) {
		err = notFound("pod %q does not exist", r.PathValue("pod")) // The kubelet names it only here.
	}
	if err != nil {
		writeError(w, err)
		return
	}
	id, err := logInstance(snapshot, opts.Container, opts.Previous)
	if err != nil {
		writeError(w, err)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	body := &flushWriter{w: w}
	switch err := s.opts.Logs.ReadLog(r.Context(), id, opts, body); {
	case err == nil || r.Context().Err() != nil:
	case body.started:
		logr.FromContextOrDiscard(r.Context()).V(1).Info("A log stream broke", "containerID", id.String(), "err", err)
		panic(http.ErrAbortHandler) // or the client would take what it has for the whole
	case errors.Is(err, fs.ErrNotExist):
		writeError(w, badRequest("unable to retrieve container logs for %s", id))
	default:
		writeError(w, err)
	}
}

type flushWriter struct {
	w       http.ResponseWriter
	started bool
}

func (f *flushWriter) Write(p []byte) (int, error) {
	f.started = true
	n, err := f.w.Write(p)
	if err == nil {
		err = http.NewResponseController(f.w).Flush()
	}
	return n, err
}

// logInstance chooses the instance of a container whose log is meant. The
// messages are the kubelet's, which scripts match.
func logInstance(snapshot *nodekit.PodSnapshot, name string, previous bool) (nodekit.ContainerID, error) {
	pod, status := snapshot.Pod, snapshot.Status
	if _, ok := podspec.Find(pod, name); !ok {
		return nodekit.ContainerID{}, notFound("container %q not found in pod %q", name, pod.Name)
	}
	if status == nil {
		status = &pod.Status
	}
	all := slices.Collect(podstatus.Containers(status))
	i := slices.IndexFunc(all, func(c *v1.ContainerStatus) bool { return c.Name == name })
	if i < 0 {
		return nodekit.ContainerID{}, badRequest("container %q in pod %q is not available", name, pod.Name)
	}
	state, last := all[i].State, all[i].LastTerminationState.Terminated
	var id string
	switch {
	case !previous && state.Running != nil:
		id = all[i].ContainerID
	case !previous && state.Terminated != nil && state.Terminated.ContainerID != "":
		id = state.Terminated.ContainerID
	case last != nil:
		id = last.ContainerID
	}
	if id, ok := nodekit.ParseContainerID(id); ok {
		return id, nil
	}
	why := "is waiting to start - no logs yet"
	switch {
	case previous:
		return nodekit.ContainerID{}, badRequest("previous terminated container %q in pod %q not found", name, pod.Name)
	case state.Terminated != nil || last != nil:
		why = "is terminated"
	case state.Waiting == nil:
	case state.Waiting.Reason == "ErrImagePull":
		why = "is waiting to start: image can't be pulled"
	case state.Waiting.Reason == "ImagePullBackOff":
		why = "is waiting to start: trying and failing to pull image"
	default:
		why = "is waiting to start: " + state.Waiting.Reason
	}
	return nodekit.ContainerID{}, badRequest("container %q in pod %q %s", name, pod.Name, why)
}
