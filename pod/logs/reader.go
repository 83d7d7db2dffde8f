package logs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"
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

// ReadLog writes the output of a container to w. The options must be valid; their
// Container and Previous are ignored, since id has settled both.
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
	file, size, err := openLog(container.GetLogPath())
	if err != nil {
		return err
	}
	log := &liveLog{path: container.GetLogPath(), file: file, decoder: newDecoder(w, newFilter(opts, time.Now()))}
	defer func() { log.file.Close() }()
	if opts.TailLines != nil {
		if log.offset, err = tailOffset(file, size, *opts.TailLines); err != nil {
			return err
		}
		// The tail may start within a record that is being written, which says
		// nothing of the format. What it skipped was valid.
		log.decoder.sawValid = log.offset > 0
	}
	if !opts.Follow {
		return log.copyUpTo(size)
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

// openLog opens the file that the runtime writes for path, and gives its size.
// In the middle of a rotation that file has another name.
func openLog(path string) (*os.File, int64, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if old, _ := rotatedFiles(path); len(old) > 0 && !strings.HasSuffix(old[len(old)-1], gzipSuffix) {
			file, err = os.Open(old[len(old)-1])
		}
	}
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err != nil {
		file.Close()
		return nil, 0, err
	}
	return file, info.Size(), nil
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
