package source

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/kubernetes/typed/core/v1/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var podResource = v1.SchemeGroupVersion.WithResource("pods")

// server is a fake API server, and the store of a Source that follows it.
type server struct {
	clienttesting.ObjectTracker
	t       *testing.T
	client  *fake.FakeCoreV1
	store   *store.Store
	down    atomic.Bool
	creates atomic.Int32
	watch   atomic.Value
}

// late is a source that a test syncs by hand.
const late nodekit.PodSource = "late"

func newServer(t *testing.T, objects ...runtime.Object) *server {
	s := &server{
		ObjectTracker: clienttesting.NewObjectTracker(scheme.Scheme, scheme.Codecs.UniversalDecoder()),
		t:             t, client: &fake.FakeCoreV1{Fake: &clienttesting.Fake{}},
		store: store.New(nodekit.SourceAPI, nodekit.SourceFile, late),
	}
	for _, object := range append(objects, &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: testNode, UID: "node-uid"}}) {
		check.Must(t, s.Add(object))
	}
	s.client.AddReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if s.down.Load() {
			return true, nil, errors.New("unreachable")
		}
		if action.GetVerb() == "list" { // A real watch misses nothing since the list.
			w, err := s.Watch(podResource, "")
			if err != nil {
				return true, nil, err
			}
			s.watch.Store(w)
		}
		if create, ok := action.(clienttesting.CreateActionImpl); ok {
			create.Object.(*v1.Pod).UID = types.UID(fmt.Sprint("mirror-", s.creates.Add(1)))
		}
		return clienttesting.ObjectReaction(s)(action)
	})
	s.client.AddWatchReactor("*", func(clienttesting.Action) (bool, watch.Interface, error) {
		if s.down.Load() {
			return true, nil, errors.New("unreachable")
		}
		return true, s.watch.Load().(watch.Interface), nil
	})
	return s
}

func (s *server) run() {
	source, err := New(testNode, s.store, Options{Client: s.client})
	check.Must(s.t, err)
	go func() { _ = source.Run(s.t.Context()) }()
	settle()
}

func settle() {
	time.Sleep(2 * maxReconnectDelay)
	synctest.Wait()
}

func (s *server) disconnect() {
	s.down.Store(true)
	s.watch.Load().(watch.Interface).Stop()
	settle()
}

// pod returns the server's pod of that name, or nil.
func (s *server) pod(name string) *v1.Pod {
	object, _ := s.Get(podResource, "default", name)
	pod, _ := object.(*v1.Pod)
	return pod
}

func (s *server) wantMirror(static, mirror types.UID) {
	s.t.Helper()
	settle()
	if got := s.store.Get(static).APICopy; got == nil || got.UID != mirror || s.pod(got.Name).UID != mirror {
		s.t.Fatalf("the mirror of %s is %v, want %s", static, got, mirror)
	}
}

func apiPod(name string, uid types.UID) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: uid}}
}

func mirrorOf(name string, static types.UID) *v1.Pod {
	pod := apiPod(name, "old-mirror-"+static)
	pod.Annotations = map[string]string{v1.MirrorPodAnnotationKey: string(static)}
	return pod
}

func TestAPIPodsAcrossAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		kept := apiPod("kept", "kept")
		kept.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "kubectl"}}
		s := newServer(t, kept, apiPod("web", "first"), apiPod("gone", "gone"))
		s.down.Store(true)
		s.run()
		select {
		case <-s.store.Synced(nodekit.SourceAPI):
			t.Fatal("synced without a list")
		case <-s.store.Synced(nodekit.SourceFile):
		}
		s.down.Store(false)
		settle()
		<-s.store.Synced(nodekit.SourceAPI)
		check.Equal(t, "managedFields", len(s.store.Get("kept").Pod.ManagedFields), 0)

		s.disconnect()
		check.Must(t, s.Delete(podResource, "default", "gone"))
		check.Must(t, s.Update(podResource, apiPod("web", "second"), "default"))
		time.Sleep(time.Hour)
		check.Equal(t, "removed during the outage", s.store.Get("gone").Removed, false)
		s.down.Store(false)
		settle()
		removed := map[types.UID]bool{}
		for snapshot := range s.store.All() {
			removed[snapshot.Pod.UID] = snapshot.Removed
		}
		check.Equal(t, "removed", removed, map[types.UID]bool{"kept": false, "gone": true, "first": true, "second": false})
	})
}

func TestMirrorFollowsTheLivesOfItsPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t)
		s.store.MarkSynced(late)
		s.store.Put(nodekit.SourceFile, apiPod("web", "static"))
		s.run()
		s.wantMirror("static", "mirror-1")
		check.Equal(t, "owner", s.pod("web").OwnerReferences,
			[]metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: testNode, UID: "node-uid", Controller: new(true)}})
		check.Equal(t, "the mirror as a pod to run", s.store.Get("mirror-1"), nil)

		check.Must(t, s.Delete(podResource, "default", "web"))
		s.wantMirror("static", "mirror-2")

		s.store.Remove("static")
		s.store.Put(nodekit.SourceFile, apiPod("web", "static"))
		s.wantMirror("static", "mirror-2")
		s.store.Forget("static")
		s.wantMirror("static", "mirror-3")

		s.disconnect()
		s.store.Remove("static")
		s.store.Put(nodekit.SourceFile, apiPod("web", "changed"))
		s.store.Forget("static")
		time.Sleep(time.Hour)
		s.down.Store(false)
		settle()
		s.wantMirror("changed", "mirror-4")

		s.store.Remove("changed")
		s.store.Forget("changed")
		settle()
		check.Equal(t, "mirror in the end", s.pod("web"), nil)
	})
}

func TestMirrorsOfAnEarlierAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ended := mirrorOf("revived", "c")
		ended.Status.Phase = v1.PodFailed
		s := newServer(t, mirrorOf("same", "a"), mirrorOf("orphan", "b"), ended)
		s.store.Put(nodekit.SourceFile, apiPod("same", "a"))
		s.store.Put(nodekit.SourceFile, apiPod("revived", "c"))
		s.store.SetStatus("c", &v1.PodStatus{Phase: v1.PodRunning})
		s.run()
		s.wantMirror("a", "old-mirror-a")
		s.wantMirror("c", "mirror-1")
		if s.pod("orphan") == nil {
			t.Error("a mirror was deleted before every source had synced")
		}
		s.store.MarkSynced(late)
		settle()
		check.Equal(t, "orphan", s.pod("orphan"), nil)
	})
}

func TestMirrorWaitsPatientlyForItsName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, apiPod("web", "ordinary"))
		s.store.MarkSynced(late)
		s.store.Put(nodekit.SourceFile, apiPod("web", "static"))
		s.run()
		time.Sleep(10 * time.Minute)
		check.Equal(t, "holder of the name", s.pod("web").UID, "ordinary")
		if calls := s.creates.Load(); calls < 10 || calls > 30 {
			t.Errorf("%d attempts in ten minutes", calls)
		}
	})
}

func TestFirstListReplacesRecalledPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, apiPod("kept", "kept"), apiPod("web", "second"))
		check.Equal(t, "recalled", s.store.Recall([]*v1.Pod{apiPod("kept", "kept"), apiPod("web", "first")}), true)
		<-s.store.MayStart(nodekit.SourceAPI)
		defer s.store.Subscribe(func(_, current *nodekit.PodSnapshot) {
			if current.Pod.UID == "second" && !s.store.Get("first").Removed {
				t.Error("a new pod is put while a deleted one has its room")
			}
		})()
		s.run()
		kept := s.store.Get("kept")
		check.Equal(t, "the wanted pod is recalled or removed", kept.Recalled() || kept.Removed, false)
		check.Equal(t, "the deleted pod is removed", s.store.Get("first").Removed, true)
		check.Equal(t, "recalled after the list", s.store.Recall([]*v1.Pod{apiPod("late", "late")}), false)
		check.Equal(t, "the late pod", s.store.Get("late"), nil)
	})
}
