//go:build e2e

package image

import (
	"net/http"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestAlwaysResolvesTheTagAfterItsRequest(t *testing.T) {
	t.Parallel()
	resolved, resume := make(chan struct{}), make(chan struct{})
	announce := sync.OnceFunc(func() { close(resolved) })
	registry := testbed.NewRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.URL.Path, "/blobs/") {
				announce()
				select {
				case <-resume:
				case <-r.Context().Done():
				}
			}
			next.ServeHTTP(w, r)
		})
	})
	node := stoppedNode(t, "{}", testbed.NodeOptions{})
	node.StartAgent(t)
	image := registry.Push(t, edition("web:latest", "old"))
	first := node.CreatePod(t, reader("first", image, v1.PullAlways))
	<-resolved
	first.WaitEvent(t, "Pulling") // Until its turn, its pull would give way.

	registry.Push(t, edition("web:latest", "new"))
	second := node.CreatePod(t, reader("second", image, v1.PullAlways))
	second.WaitEvent(t, "Pulling")
	close(resume)
	expectEdition(t, first, "old")
	expectEdition(t, second, "new")
}

func TestPrivateImageIsOnlyForThoseWhoCouldPullIt(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "kubelet 1.34 lets any pod use an image that is on the node")
	registry, node := newRegistry(t), stoppedNode(t, "{}", testbed.NodeOptions{})
	node.Runtime.Import(t, edition(registry.Host+"/alice/preloaded:1", "preloaded"))
	node.StartAgent(t)
	image := registry.Push(t, edition("alice/web:1", "private"))
	for _, user := range []string{"alice", "bob"} {
		testbed.Create(t, node.Cluster.Client.CoreV1().Secrets(node.Cluster.Namespace(t)), &v1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: user}, Type: v1.SecretTypeDockerConfigJson,
			StringData: map[string]string{v1.DockerConfigJsonKey: dockerConfig(registry.Host, user)},
		})
	}
	as := func(user string, pod *v1.Pod) *testbed.Pod {
		pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{{Name: user}}
		return node.CreatePod(t, pod)
	}
	wantKeptOut := func(pod *testbed.Pod, reason string) {
		t.Helper()
		status := pod.WaitContainer(t, "main", "run or kept out", func(s v1.ContainerStatus) bool {
			return s.ContainerID != "" || s.State.Waiting != nil && strings.Contains(s.State.Waiting.Reason, reason)
		})
		check.Equal(t, "the container of "+pod.Name, status.ContainerID, "")
	}
	expectEdition(t, as("alice", reader("owner", image, v1.PullIfNotPresent)), "private")

	node.KillAgent(t)
	node.StartAgent(t)
	wantKeptOut(as("bob", reader("other", image, v1.PullIfNotPresent)), "ImagePull")
	wantKeptOut(node.CreatePod(t, reader("anonymous", image, v1.PullIfNotPresent)), "ImagePull")
	wantKeptOut(node.CreatePod(t, reader("never", image, v1.PullNever)), "ErrImageNeverPull")
	wantKeptOut(node.CreatePod(t, reader("by-id", imageID(t, node.Runtime, image), v1.PullNever)), "ErrImageNeverPull")
	expectEdition(t, as("alice", reader("owner-again", image, v1.PullNever)), "private")
	expectEdition(t, node.CreatePod(t, reader("preloaded", registry.Host+"/alice/preloaded:1", v1.PullNever)), "preloaded")
}

// kubernetes#51017
func TestStatusNamesTheTagThatWasAskedFor(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet shows the first tag that the runtime lists")
	node, spec := testbed.SharedNode(t), testbed.NewPod("twins", testbed.Idle("a"), testbed.Idle("b"))
	for i := range spec.Spec.Containers {
		c := &spec.Spec.Containers[i]
		c.Image = "nodekit.test/twin:" + c.Name
		node.Runtime.Import(t, edition(c.Image, "twin"))
	}
	for _, status := range node.CreatePod(t, spec).WaitReady(t).Status.ContainerStatuses {
		check.Equal(t, "the image of "+status.Name, status.Image, "nodekit.test/twin:"+status.Name)
	}
}
