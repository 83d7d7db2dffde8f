package store_test

import (
	"slices"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
)

func newPod(uid types.UID) *v1.Pod { return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}} }

func TestEachLifeStartsAfresh(t *testing.T) {
	pods := store.New()
	pods.Put(nodekit.SourceFile, newPod("a"))
	pods.SetStatus("a", &v1.PodStatus{})
	pods.SetMirror("a", newPod("mirror"))
	pods.Put(nodekit.SourceFile, newPod("a"))
	first := pods.Get("a")
	if first.Status == nil || first.APICopy.UID != "mirror" {
		t.Errorf("an update lost part of %+v", first)
	}
	pods.Remove("a")
	pods.Put(nodekit.SourceFile, newPod("a"))
	pods.Forget("a")
	if second := pods.Get("a"); second.Life == first.Life || second.Removed || second.Status != nil || second.APICopy != nil || first.Removed {
		t.Errorf("after %+v comes %+v", first, second)
	}

	pods.Remove("a")
	pods.Put(nodekit.SourceFile, newPod("a"))
	pods.Remove("a")
	pods.Forget("a")
	pods.SetStatus("a", &v1.PodStatus{})
	if got := pods.Get("a"); got != nil {
		t.Errorf("a life that was withdrawn began: %+v", got)
	}
}

func TestRenewBeginsALifeOnlyForAWantedPodOfTheNode(t *testing.T) {
	pods := store.New()
	pods.Put(nodekit.SourceAPI, newPod("api"))
	for _, uid := range []types.UID{"kept", "removed before", "removed after"} {
		pods.Put(nodekit.SourceFile, newPod(uid))
	}
	first := pods.Get("kept")
	pods.Remove("removed before")
	for snapshot := range pods.All() {
		pods.Renew(snapshot.Pod.UID)
	}
	pods.Remove("removed after")
	var left []types.UID
	for snapshot := range pods.All() {
		if snapshot.Removed {
			pods.Forget(snapshot.Pod.UID)
		}
		if pods.Get(snapshot.Pod.UID) != nil {
			left = append(left, snapshot.Pod.UID)
		}
	}
	if !slices.Equal(left, []types.UID{"api", "kept"}) || pods.Get("kept").Life == first.Life || pods.Get("api").Life != 1 {
		t.Errorf("%q are left, with %+v and %+v", left, pods.Get("api"), pods.Get("kept"))
	}
}

func TestAPIPodCannotClaimToBeStatic(t *testing.T) {
	pods, pod := store.New(), newPod("a")
	pod.Annotations = map[string]string{nodekit.SourceAnnotation: "file"}
	pods.Put(nodekit.SourceAPI, pod)
	pods.SetMirror("a", newPod("mirror"))
	if got := pods.Get("a"); nodekit.IsStatic(got.Pod) || got.APICopy != pod || pod.Annotations[nodekit.SourceAnnotation] != "file" {
		t.Errorf("got %+v from %v", got, pod.Annotations)
	}
}

func TestSourcesSyncApart(t *testing.T) {
	pods := store.New(nodekit.SourceAPI, nodekit.SourceFile)
	want := func(want ...bool) {
		t.Helper()
		for i, synced := range []<-chan struct{}{pods.Synced(nodekit.SourceFile), pods.Synced(nodekit.SourceAPI), pods.Synced("other"), pods.AllSynced()} {
			got := true
			select {
			case <-synced:
			default:
				got = false
			}
			if got != want[i] {
				t.Errorf("channel %d: closed is %v", i, got)
			}
		}
	}
	pods.MarkSynced(nodekit.SourceFile)
	pods.MarkSynced(nodekit.SourceFile)
	want(true, false, false, false)
	pods.MarkSynced(nodekit.SourceAPI)
	want(true, true, true, true)
}

func TestSubscriberSeesEveryChangeInOrder(t *testing.T) {
	pods := store.New()
	var writers sync.WaitGroup
	for _, uid := range []types.UID{"d", "c", "b", "a"} {
		writers.Go(func() {
			for range 200 {
				pods.Put(nodekit.SourceAPI, newPod(uid))
				pods.SetStatus(uid, &v1.PodStatus{})
			}
		})
	}
	seen := map[types.UID]*nodekit.PodSnapshot{}
	cancel := pods.Subscribe(func(old, current *nodekit.PodSnapshot) {
		if old != seen[current.Pod.UID] || old != nil && old.Revision >= current.Revision {
			t.Errorf("%+v follows %+v, but the last was %+v", current, old, seen[current.Pod.UID])
		}
		seen[current.Pod.UID] = current
	})
	writers.Wait()
	cancel()
	if all := slices.Collect(pods.All()); !slices.Equal(all, []*nodekit.PodSnapshot{seen["a"], seen["b"], seen["c"], seen["d"]}) {
		t.Errorf("the store has %v, the subscriber %v", all, seen)
	}
	if pods.Put(nodekit.SourceAPI, newPod("e")); seen["e"] != nil {
		t.Error("notified after cancel")
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestStartingAndCleaningUpAreAllowedApart(t *testing.T) {
	expect := func(when string, pods *store.Store, start, cleanUp bool) {
		t.Helper()
		mayStart, mayCleanUp := isClosed(pods.MayStart(nodekit.SourceAPI)), isClosed(pods.MayCleanUp(nodekit.SourceAPI))
		if mayStart != start || mayCleanUp != cleanUp {
			t.Errorf("%s: may start: %t, may clean up: %t", when, mayStart, mayCleanUp)
		}
	}
	expect("with no sources", store.New(), true, false)

	pods := store.New(nodekit.SourceAPI)
	expect("at first", pods, false, false)
	pods.AllowStart(nodekit.SourceAPI)
	expect("after AllowStart", pods, true, false)
	pods.MarkSynced(nodekit.SourceAPI)
	expect("after MarkSynced", pods, true, true)
}
