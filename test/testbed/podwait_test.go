package testbed

import (
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

func TestWatchMayOvertakeTheReadOfADeletedPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		at := func(version string) *v1.Pod { return &v1.Pod{ObjectMeta: metav1.ObjectMeta{ResourceVersion: version}} }
		client := fake.NewClientset()
		pod := &Pod{Name: "mirror", cluster: &Cluster{Client: client}, recorder: &recorder{changed: make(chan struct{})}}
		pod.recorder.add(at("1"), false)
		// By the time NotFound arrives, the watch has shown the deletion and a successor.
		client.PrependReactor("get", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
			pod.recorder.add(at("2"), true)
			pod.recorder.add(at("3"), false)
			return false, nil, nil
		})
		if got := pod.Wait(t, "there", func(*v1.Pod) bool { return true }); got.ResourceVersion != "3" {
			t.Errorf("the wait saw version %s, want 3", got.ResourceVersion)
		}
	})
}
