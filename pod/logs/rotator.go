package logs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// runtimeTimeout bounds how long one container's hung call holds up the others' rotation.
const runtimeTimeout = 10 * time.Second

// Runtime is the part of a criclient.Client that this package uses.
type Runtime interface {
	RuntimeService() runtimeapi.RuntimeServiceClient
	Containers(ctx context.Context, filter *runtimeapi.ContainerFilter) iter.Seq2[*runtimeapi.Container, error]
}

// Pods is the part of pod/store that a [Rotator] reads.
type Pods interface {
	All() iter.Seq[*nodekit.PodSnapshot]
}

// RotatorOptions configure a [Rotator]. The zero value has the kubelet's defaults.
type RotatorOptions struct {
	// MaxSize is the size in bytes at which a file is rotated. Zero means 10 MiB,
	// and a negative size turns rotation off.
	MaxSize int64
	// MaxFiles is how many files a container may have, the live one included. It
	// must be at least 2. Zero means 5.
	MaxFiles int
	// Interval is the time between looks at the sizes. Zero means 10 seconds.
	Interval time.Duration
	// Workers is how many logs may be rotated at once. Zero means 1.
	Workers int
}

// A Rotator bounds the logs of running containers. While all pods are settled and
// no file is due, a look costs one stat for each container, and no call to the runtime.
type Rotator struct {
	client  Runtime
	runtime runtimeapi.RuntimeServiceClient
	pods    Pods
	opts    RotatorOptions
	paths   map[string]string // by container ID, of those that ran at the last look
	// listed means that the runtime's last list of containers was complete.
	listed bool
}

// NewRotator returns a rotator for the runtime's running containers. The pods only
// tell it when to ask the runtime which those are.
func NewRotator(client Runtime, pods Pods, opts RotatorOptions) (*Rotator, error) {
	opts.MaxSize = cmp.Or(opts.MaxSize, 10<<20)
	opts.MaxFiles = cmp.Or(opts.MaxFiles, 5)
	opts.Interval = cmp.Or(opts.Interval, 10*time.Second)
	opts.Workers = cmp.Or(opts.Workers, 1)
	switch {
	case client == nil || pods == nil:
		return nil, errors.New("logs: a CRI client and pods are required")
	case opts.MaxFiles < 2:
		return nil, fmt.Errorf("logs: RotatorOptions.MaxFiles is %d, but must be at least 2", opts.MaxFiles)
	case opts.Interval < 0:
		return nil, fmt.Errorf("logs: RotatorOptions.Interval is %v, but must not be negative", opts.Interval)
	case opts.Workers < 0:
		return nil, fmt.Errorf("logs: RotatorOptions.Workers is %d, but must not be negative", opts.Workers)
	}
	return &Rotator{client: client, runtime: client.RuntimeService(), pods: pods, opts: opts}, nil
}

// Run rotates logs until ctx ends, and then returns nil. A failure is logged,
// and tried again at the next look. Call it once.
func (r *Rotator) Run(ctx context.Context) error {
	ticker := time.NewTicker(r.opts.Interval)
	defer ticker.Stop()
	if r.opts.MaxSize < 0 {
		ticker.Stop()
	}
	for {
		select {
		case <-ticker.C:
			r.look(ctx)
		case <-ctx.Done():
			return nil
		}
	}
}

func (r *Rotator) look(ctx context.Context) {
	report := func(id string, err error) {
		// A file or container that is gone was removed meanwhile.
		if err != nil && !errors.Is(err, fs.ErrNotExist) && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Failed to rotate a container's log", "containerID", id)
		}
	}
	var workers errgroup.Group
	workers.SetLimit(r.opts.Workers)
	paths := make(map[string]string, len(r.paths))
	for _, id := range r.running(ctx) {
		path, known := r.paths[id]
		if !known {
			var err error
			if path, err = r.logPath(ctx, id); err != nil {
				report(id, err)
				r.listed = false // No status may ever name it.
				continue
			}
		}
		paths[id] = path
		if path == "" {
			continue
		}
		if info, err := os.Stat(path); err != nil || info.Size() >= r.opts.MaxSize {
			workers.Go(func() error {
				report(id, r.rotate(ctx, id, path))
				return nil
			})
		}
	}
	_ = workers.Wait()
	r.paths = paths
}

func (r *Rotator) logPath(ctx context.Context, id string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	container, err := containerStatus(ctx, r.runtime, id)
	return container.GetLogPath(), err
}

// running returns the IDs of the running containers. Statuses leave out those that are
// in their postStart handler, and those whose pods are unknown while the API server is away.
func (r *Rotator) running(ctx context.Context) []string {
	ids, settled := r.shownAsRunning()
	if settled && r.listed && ids.Equal(sets.KeySet(r.paths)) {
		return sets.List(ids)
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	running := &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}
	for c, err := range r.client.Containers(ctx, &runtimeapi.ContainerFilter{State: running}) {
		if err != nil {
			r.listed = false
			return sets.List(ids.Union(sets.KeySet(r.paths)))
		}
		if c.GetLabels()[kubelettypes.KubernetesPodUIDLabel] != "" {
			ids.Insert(c.GetId())
		}
	}
	r.listed = true
	return sets.List(ids)
}

// shownAsRunning also reports whether no other container may be starting.
func (r *Rotator) shownAsRunning() (ids sets.Set[string], settled bool) {
	ids, settled = sets.New[string](), true
	for snapshot := range r.pods.All() {
		if snapshot.Status == nil {
			settled = false
		}
		for id := range podstatus.Running(snapshot.Status) {
			ids.Insert(id.ID)
		}
		for c := range podstatus.Containers(snapshot.Status) {
			if c.State.Waiting != nil && !podstatus.Terminal(snapshot.Status) {
				settled = false
			}
		}
	}
	return ids, settled
}

// rotate has the runtime start a new file at path. If there is none, it was
// deleted or an earlier rotation was cut short, and the rest is still to do.
func (r *Rotator) rotate(ctx context.Context, id, path string) error {
	aside := nextRotatedName(path, time.Now())
	if exists(aside) {
		return nil // a second rotation within a second must wait for a name
	}
	if err := os.Rename(path, aside); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	if _, err := r.runtime.ReopenContainerLog(ctx, &runtimeapi.ReopenContainerLogRequest{ContainerId: id}); err != nil {
		// If there is a new file, only the reply was lost.
		if !exists(path) && exists(aside) {
			err = errors.Join(err, os.Rename(aside, path))
		}
		return fmt.Errorf("reopening %s: %w", path, err)
	}
	return tidyRotated(path, r.opts.MaxFiles-1)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
