package lifecycle

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// mirrorTimeout is how long an adopted static pod's first status waits for the
// mirror, which knows what was published before. The API server may be down.
const mirrorTimeout = 2 * time.Second

// adoptStatus finds the status that an earlier agent published.
func (w *worker) adoptStatus(ctx context.Context) {
	if w.origin != originAdopted {
		return
	}
	if w.isMirrored() {
		w.published.adopted = w.mirrorStatus(ctx)
	} else {
		w.published.adopted = &w.pod.Status
	}
	w.published.status = w.published.adopted
}

// mirrorStatus returns the status of the pod's mirror, or nil if there is none to go by.
func (w *worker) mirrorStatus(ctx context.Context) *v1.PodStatus {
	select {
	case <-w.m.store.Synced(nodekit.SourceAPI):
	case <-time.After(mirrorTimeout):
	case <-ctx.Done():
	}
	snapshot := w.m.store.Get(w.uid)
	if snapshot == nil || snapshot.APICopy == nil {
		return nil
	}
	// A static pod has no controller to replace it, so it gets another chance.
	if nodekit.IsStatic(w.pod) && endedByTheNode(snapshot.APICopy) {
		return nil
	}
	return &snapshot.APICopy.Status
}

// endedByTheNode reports whether a pod shows an end that its containers did not bring about.
func endedByTheNode(pod *v1.Pod) bool {
	if !isTerminal(&pod.Status) {
		return false
	}
	return pod.Status.Reason != "" || pod.Spec.RestartPolicy == v1.RestartPolicyAlways
}

// adoptContainers decides what an earlier agent may have left half done. It is given the
// first observation of the pod.
func (w *worker) adoptContainers(state *nodekit.PodState) {
	_, hasCheckpoint := w.checkpoint.get()
	for c := range podspec.All(w.pod) {
		instance := state.Newest(c.Name)
		if instance == nil {
			continue
		}
		// A runtime that loses an exit can show the instance as created. Only a
		// checkpoint that lacks the start proves that there was none.
		if instance.Phase == nodekit.ContainerCreated && runsOnce(w.pod, c) && !hasCheckpoint {
			w.checkpoint.setStart(c.Name, startRecord{instanceID(instance.ID), instance.RestartCount})
		}
		if hasPostStart(c) && instance.Phase != nodekit.ContainerCreated && w.inheritsPostStart(instance) {
			w.progress.postStarts[c.Name] = instance.ID
		}
	}
}

// inheritsPostStart reports whether an instance's postStart handler counts as done
// although no checkpoint may say so.
func (w *worker) inheritsPostStart(instance *nodekit.ContainerState) bool {
	if w.published.adopted == nil {
		// A static pod without a mirror may be a kubelet's, and have run for months.
		_, recorded := w.progress.postStarts[instance.Name]
		return !recorded
	}
	// Neither this agent nor a kubelet shows an instance as running before then.
	for status := range podstatus.Containers(w.published.adopted) {
		if status.ContainerID == instance.ID.String() && status.State.Running != nil {
			return true
		}
	}
	return false
}
