//go:build e2e

package image

import (
	"context"
	"errors"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The pod waits for a volume, while its images are pulled and its app container's tag moves.
func TestImagesArePulledEarly(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet pulls an image only at its container's turn")
	registry, node := newRegistry(t), stoppedNode(t, "{}", testbed.NodeOptions{})
	node.StartAgent(t)
	initImage := registry.Push(t, edition("public/ahead-init:1", "ahead-init"))
	appImage := registry.Push(t, edition("public/ahead:latest", "before"))
	spec := reader("ahead", appImage, v1.PullAlways)
	spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", "true")}
	init := &spec.Spec.InitContainers[0]
	init.Image, init.ImagePullPolicy = initImage, v1.PullIfNotPresent
	init.VolumeMounts = []v1.VolumeMount{{Name: "late", MountPath: "/late"}}
	late := &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "late"}}
	spec.Spec.Volumes = []v1.Volume{{Name: "late", VolumeSource: v1.VolumeSource{ConfigMap: late}}}
	pod := node.CreatePod(t, spec)
	testbed.Eventually(t, "both images are on the node", func(context.Context) error {
		if imageID(t, node.Runtime, initImage) == "" || imageID(t, node.Runtime, appImage) == "" {
			return errors.New("one is absent")
		}
		return nil
	})

	registry.Push(t, edition("public/ahead:latest", "after"))
	configMaps := node.Cluster.Client.CoreV1().ConfigMaps(pod.Namespace)
	_, err := configMaps.Create(context.Background(), &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "late"}}, metav1.CreateOptions{})
	check.Must(t, err)
	expectEdition(t, pod, "after")
}
