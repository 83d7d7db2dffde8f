package lifecycle

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// allocate returns the resources that the pod should run with.
func (w *worker) allocate(ctx context.Context, state *nodekit.PodState) nodekit.Allocation {
	allocation := nodekit.Allocation{Pod: w.pod}
	if stage := w.progress.stage; stage.holdsResources() {
		if stage.isEnding() {
			state = nil // This tells the Resizer to grant nothing new.
		}
		allocation = w.m.hooks.allocate(ctx, w.pod, state)
	}
	if w.allocated != nil && w.allocated != allocation.Pod {
		w.noteResizes(w.allocated, allocation.Pod)
	}
	w.allocated = allocation.Pod
	return allocation
}

// noteResizes has the hooks see a change of a container's resources. The change may
// also be the cure for the container's failures, so its back-off ends.
func (w *worker) noteResizes(before, after *v1.Pod) {
	for c := range podspec.All(after) {
		old, existed := podspec.Find(before, c.Name)
		if existed && !equality.Semantic.DeepEqual(&old.Resources, &c.Resources) {
			w.outdateHooks()
			w.progress.retryNow(curesAll)
			w.progress.resetCrashBackOff(c.Name)
		}
	}
}
