package heartbeat

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAmendmentsAreWrittenOnce(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, _ := w.start(t, Options{})
		w.edit(func() { w.nodeWrites = 0 }, 0)
		h.Amend(func(node *v1.Node) {
			node.Labels["example.com/rack"] = "7"
			node.Spec.Unschedulable = true
			node.Status.Conditions = append(node.Status.Conditions,
				v1.NodeCondition{Type: "FanBroken", Status: v1.ConditionFalse, LastHeartbeatTime: metav1.Now()},
				v1.NodeCondition{Type: v1.NodeReady, Status: v1.ConditionFalse, Reason: "ShuttingDown"})
		})
		w.advance(time.Minute)
		equal(t, "writes", w.nodeWrites, 1)
		equal(t, "label", w.node.Labels["example.com/rack"], "7")
		equal(t, "conditions", len(w.node.Status.Conditions), 5)
		equal(t, "Ready", w.condition(v1.NodeReady).Reason, "ShuttingDown")
		equal(t, "unschedulable", h.Node().Spec.Unschedulable, false)
	})
}

func TestOnlyThisAgentsFeaturesAreDeclared(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, _ := w.start(t, Options{})
		w.editNode(func(node *v1.Node) { node.Status.DeclaredFeatures = []string{"ExtendWebSocketsToKubelet"} })
		w.advance(time.Minute)
		equal(t, "a kubelet's", w.node.Status.DeclaredFeatures, nil)
		h.Declare(func(RuntimeStatus) []string { return []string{"B", "A"} })
		h.Declare(func(RuntimeStatus) []string { return []string{"A"} })
		w.advance(time.Minute)
		equal(t, "the agent's", w.node.Status.DeclaredFeatures, []string{"A", "B"})
	})
}

// inUse amends the Node with one volume for as long as it is set.
type inUse struct{ atomic.Bool }

func (u *inUse) amend(node *v1.Node) {
	node.Status.VolumesInUse = nil
	if u.Load() {
		node.Status.VolumesInUse = []v1.UniqueVolumeName{"disk"}
	}
}

// await returns a function that reports whether Await has returned.
func await(t *testing.T, h *Heartbeat) (done func() bool) {
	var returned atomic.Bool
	go func() {
		err := h.Await(t.Context(), func(node *v1.Node) bool { return slices.Contains(node.Status.VolumesInUse, "disk") })
		returned.Store(err == nil)
	}()
	return func() bool {
		synctest.Wait()
		return returned.Load()
	}
}

// startInUse runs a heartbeat until it has written that the volume is in use.
func (w *world) startInUse(t *testing.T) (*Heartbeat, *inUse) {
	t.Helper()
	h, _ := w.start(t, Options{})
	volume := new(inUse)
	volume.Store(true)
	h.Amend(volume.amend)
	equal(t, "returned at first", await(t, h)(), true)
	return h, volume
}

func TestAwaitReturnsOnceWritten(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, _ := w.start(t, Options{})
		var volume inUse
		h.Amend(volume.amend)
		w.edit(func() { w.apiDown = true }, 0)
		volume.Store(true)
		done := await(t, h)
		w.advance(time.Minute)
		equal(t, "returned while the API server is down", done(), false)
		w.edit(func() { w.apiDown = false }, 5*time.Second)
		equal(t, "returned", done(), true)
		equal(t, "stored", len(w.node.Status.VolumesInUse), 1)
	})
}

func TestAwaitDistrustsACopyThatAWriteMayUndo(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, volume := w.startInUse(t)

		// The write that takes the volume out gets no answer, and so may still arrive.
		w.edit(func() { w.apiDown = true }, 0)
		volume.Store(false)
		h.Wake()
		w.advance(time.Second)
		volume.Store(true)
		done := await(t, h)
		equal(t, "returned in doubt", done(), false)
		w.edit(func() { w.apiDown, w.nodeWrites = false, 0 }, 5*time.Second)
		equal(t, "returned", done(), true)
		equal(t, "writes that end the doubt", w.nodeWrites, 1)
	})
}

func TestAwaitDistrustsAWatchFromBeforeARestore(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, volume := w.startInUse(t)

		// The watch never shows the next write, but a change that the restore has undone.
		var undone *v1.Node
		w.edit(func() { undone, w.watchStalled = w.node.DeepCopy(), true }, 0)
		undone.ResourceVersion = "1000"
		volume.Store(false)
		h.Wake()
		w.advance(time.Second)
		w.edit(func() {
			w.apiDown = true
			w.watchers[0].Modify(undone)
		}, 0)
		equal(t, "the version taken for the latest", h.Node().ResourceVersion, w.node.ResourceVersion)

		volume.Store(true)
		done := await(t, h)
		equal(t, "returned on the watch's word", done(), false)
		w.edit(func() { w.apiDown, w.watchStalled = false, false }, 5*time.Second)
		equal(t, "returned", done(), true)
		equal(t, "stored", len(w.node.Status.VolumesInUse), 1)
	})
}

func TestAwaitReadyIgnoresAnEarlierAgentsWord(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		_, stop := w.start(t, Options{})
		stop()
		w.edit(func() { w.statusErr = errDown }, 0)
		h, _ := w.start(t, Options{})
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		equal(t, "with the runtime down", message(h.AwaitReady(ctx)), context.DeadlineExceeded.Error())
		w.edit(func() { w.statusErr = nil }, 0)
		equal(t, "with the runtime up", h.AwaitReady(t.Context()), nil)
	})
}

func TestFeaturesThatAServerHasDroppedWaitForTheNextReport(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		_, stop := w.start(t, Options{})
		stop()
		w.edit(func() { w.nodeWrites = 0 }, time.Second)
		h, _ := w.start(t, Options{ReportInterval: 5 * time.Minute})
		h.Declare(func(RuntimeStatus) []string { return []string{"A"} })
		w.advance(time.Minute)
		equal(t, "the writes of a restart", w.nodeWrites, 0)
		w.advance(5 * time.Minute)
		equal(t, "the features", w.node.Status.DeclaredFeatures, []string{"A"})
	})
}
