package source

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFeedKeepsTheLastGoodVersionOfEachPod(t *testing.T) {
	pods := store.New()
	sources, err := New("node", pods, Options{})
	check.Must(t, err)
	for _, name := range []nodekit.PodSource{"", nodekit.SourceAPI, nodekit.SourceFile} {
		if _, err := sources.NewFeed(name); err == nil {
			t.Errorf("a feed may be named %q", name)
		}
	}
	feed, err := sources.NewFeed("fleet")
	check.Must(t, err)
	pod := func(name, image string) *v1.Pod {
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: image}}}}
	}
	wanted := func() map[string]string {
		images := map[string]string{}
		for snapshot := range pods.All() {
			if !snapshot.Removed {
				images[snapshot.Pod.Name] += snapshot.Pod.Spec.Containers[0].Image
			}
			check.Equal(t, "whether the pod is critical", nodekit.IsCritical(snapshot.Pod), false)
		}
		return images
	}

	check.Must(t, feed.Replace(pod("a", "1"), pod("b", "1"), pod("c", "1")))
	check.Contains(t, "the error", fmt.Sprint(feed.Replace(pod("a", ""), pod("b", "2"))), "pod default/a")
	check.Equal(t, "the images", wanted(), map[string]string{"a-node": "1", "b-node": "2"})
}
