package logs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
)

// ReaderOptions configure a [Reader]. There are none yet.
type ReaderOptions struct{}

// A Reader reads containers' logs. It is safe for concurrent use.
type Reader struct {
	runtime runtimeapi.RuntimeServiceClient
}

// NewReader returns a reader that asks client where logs are, and whether their
// containers still run.
func NewReader(client Runtime, _ ReaderOptions) (*Reader, error) {
	if client == nil {
		return nil, errors.New("logs: a CRI client is required")
	}
	return &Reader{client.RuntimeService()}, nil
}

// ReadLog writes the output of a container to w, from all the files of its log. The options
// must be valid; their Container and Previous are ignored, since id has settled both.
//
// With Follow, it first makes an empty write to show that the log is open, and
// returns when the container has exited or ctx ends. If the container or its
// log is gone, the error wraps [fs.ErrNotExist].
func (r *Reader) ReadLog(ctx context.Context, id nodekit.ContainerID, opts *v1.PodLogOptions, w io.Writer) error {
	container, err := containerStatus(ctx, r.runtime, id.ID)
	if err != nil {
		return err
	}
	err = r.read(ctx, container, opts, &limitWriter{w, ptr.Deref(opts.LimitBytes, math.MaxInt64)})
	if err != nil && !errors.Is(err, errLimit) {
		return fmt.Errorf("reading the log of container %s: %w", id, err)
	}
	return nil
}

func (r *Reader) read(ctx context.Context, container *runtimeapi.ContainerStatus, opts *v1.PodLogOptions, w io.Writer) error {
	log, err := openCursor(container.GetLogPath(), newDecoder(w, newFilter(opts, time.Now())))
	if err != nil {
		return err
	}
	defer log.close()
	if opts.TailLines != nil {
		if err := log.seekTail(ctx, *opts.TailLines); err != nil {
			return err
		}
	}
	if !opts.Follow {
		return log.copyKnown(ctx)
	}
	if _, err := w.Write(nil); err != nil {
		return err
	}
	return log.follow(ctx, func() (bool, error) { return r.exited(ctx, container.GetId()) })
}

func (r *Reader) exited(ctx context.Context, id string) (bool, error) {
	container, err := containerStatus(ctx, r.runtime, id)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return true, nil
	case status.Code(err) == codes.Unavailable: // containers outlive a runtime's restart
		return false, nil
	}
	return container.GetState() != runtimeapi.ContainerState_CONTAINER_RUNNING, err
}

func containerStatus(ctx context.Context, runtime runtimeapi.RuntimeServiceClient, id string) (*runtimeapi.ContainerStatus, error) {
	reply, err := runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id})
	if status.Code(err) == codes.NotFound {
		return nil, fmt.Errorf("container %s: %w", id, fs.ErrNotExist)
	}
	return reply.GetStatus(), err
}

func newFilter(opts *v1.PodLogOptions, now time.Time) filter {
	f := filter{timestamps: opts.Timestamps}
	if opts.SinceTime != nil {
		f.since = opts.SinceTime.Time
	}
	if opts.SinceSeconds != nil {
		// Any more would overflow a Duration.
		f.since = now.Add(-time.Duration(min(*opts.SinceSeconds, math.MaxInt32)) * time.Second)
	}
	switch ptr.Deref(opts.Stream, v1.LogStreamAll) {
	case v1.LogStreamStdout:
		f.stream = runtimeapi.Stdout
	case v1.LogStreamStderr:
		f.stream = runtimeapi.Stderr
	}
	return f
}

var errLimit = errors.New("limit reached")

// limitWriter fails with errLimit as soon as it has passed on enough.
type limitWriter struct {
	w    io.Writer
	left int64
}

func (l *limitWriter) Write(p []byte) (int, error) {
	n, err := l.w.Write(p[:min(int64(len(p)), l.left)])
	if l.left -= int64(n); err == nil && l.left == 0 {
		err = errLimit
	}
	return n, err
}
