package allocation

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/background"
)

// handback keeps the kubelet's own records true, for the day that it comes back. It
// would refuse a running pod whose desired resources don't fit, and restart a
// RestartContainer container whose applied ones it lacks or has wrong.
//
// Nothing here depends on those files, so no pod waits for them while run is
// running, and a failure is only logged.
type handback struct {
	enabled bool
	changed chan struct{}

	mu      sync.Mutex
	running bool
	// pending is what the files are yet to be told. Nil is a pod that has gone.
	pending map[types.UID]*record

	writing            sync.Mutex
	allocated, applied kubeletFile
}

func newHandback(rootDir string) *handback {
	return &handback{
		enabled: rootDir != "", changed: make(chan struct{}, 1), pending: map[types.UID]*record{},
		allocated: kubeletFile{path: filepath.Join(rootDir, "allocated_pods_state")},
		applied:   kubeletFile{path: filepath.Join(rootDir, "actuated_pods_state")},
	}
}

func restartsOnResize(pod *v1.Pod) bool {
	for c := range resizable(pod) {
		if slices.ContainsFunc(c.ResizePolicy, func(p v1.ContainerResizePolicy) bool { return p.RestartPolicy == v1.RestartContainer }) {
			return true
		}
	}
	return false
}

func (h *handback) put(ctx context.Context, uid types.UID, r record) { h.tell(ctx, uid, &r) }
func (h *handback) remove(ctx context.Context, uid types.UID)        { h.tell(ctx, uid, nil) }

func (h *handback) tell(ctx context.Context, uid types.UID, r *record) {
	if !h.enabled {
		return
	}
	h.mu.Lock()
	h.pending[uid] = r
	running := h.running
	h.mu.Unlock()
	if !running {
		h.write(ctx)
		return
	}
	background.Notify(h.changed)
}

// run writes the changes until ctx ends, and leaves none unwritten.
func (h *handback) run(ctx context.Context) {
	for running := true; ; {
		h.mu.Lock()
		h.running = running
		h.mu.Unlock()
		if h.write(ctx); !running {
			return
		}
		select {
		case <-h.changed:
		case <-ctx.Done():
			running = false
		}
	}
}

func (h *handback) write(ctx context.Context) {
	h.writing.Lock()
	defer h.writing.Unlock()
	h.mu.Lock()
	pending := h.pending
	h.pending = map[types.UID]*record{}
	h.mu.Unlock()

	log := logr.FromContextOrDiscard(ctx)
	if err := errors.Join(h.allocated.update(log, pending, allocatedEntry), h.applied.update(log, pending, appliedEntry)); err != nil {
		log.Error(err, "Could not keep a kubelet's record of pods' resources current")
	}
}
