package lifecycle_test

import (
	"testing"
	"time"

	"github.com/nodekit/nodekit"
)

// restartWithOldPod leaves a static pod of the source running, and starts an agent whose sources have not synced.
func (r *rig) restartWithOldPod(source nodekit.PodSource) {
	r.programs["a"] = program{stopDelay: second}
	r.start()
	r.store.Put(source, static("p", "old", container("a")))
	r.takeTimeline()
	r.startUnsynced()
	r.store.AddSource(nodekit.SourceHTTP)
}

func TestStaticPodMovesWithoutWaitingForItsOldSource(t *testing.T) {
	for from, to := range map[nodekit.PodSource]nodekit.PodSource{nodekit.SourceHTTP: nodekit.SourceFile, nodekit.SourceFile: nodekit.SourceHTTP} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.restartWithOldPod(from)
			r.store.Put(to, static("other", "other", container("c")))
			r.store.MarkSynced(to)
			r.wantOrder("0s sandbox other", "0s start c")
			r.store.Put(to, static("p", "new", container("b")))
			r.advance(time.Minute)
			r.wantOrder("0s signal a, grace 2s", "1s exit a 0", "1s unsandbox old", "1s sandbox new", "1s start b")
		})
	}
}

func TestSavedCopyNeitherReplacesNorJoinsARunningPod(t *testing.T) {
	for _, from := range []nodekit.PodSource{nodekit.SourceHTTP, nodekit.SourceFile} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.restartWithOldPod(from)
			r.store.Put(nodekit.SourceHTTP, static("p", "new", container("b")))
			r.store.AllowStart(nodekit.SourceHTTP)
			r.advance(time.Minute)
			r.wantOrder()
			r.store.MarkSynced(nodekit.SourceHTTP)
			r.advance(time.Minute)
			r.wantOrder("0s signal a, grace 2s", "1s exit a 0", "1s unsandbox old", "1s sandbox new", "1s start b")
		})
	}
}
