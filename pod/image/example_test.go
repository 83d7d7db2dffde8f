package image_test

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/image"
)

// An image is safe from collection for as long as its pod lasts. In an agent, the
// manager is one of the lifecycle's hooks, and Run does the collecting.
func Example() {
	ctx := context.Background()
	runtime := critest.Start(critest.Options{})
	defer runtime.Close()
	images, err := image.New("node-1", runtime.Client(), image.Options{MaxParallelPulls: 3})
	if err != nil {
		panic(err)
	}

	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "1"}}
	for _, policy := range []v1.PullPolicy{v1.PullNever, v1.PullIfNotPresent} {
		_, err := images.EnsureImage(ctx, pod, v1.ImageVolumeSource{Reference: "example.com/web:1", PullPolicy: policy}, nil)
		fmt.Printf("%s: %v\n", policy, err)
	}

	freed, _ := images.ReclaimUnused(ctx)
	fmt.Println("bytes freed beside the pod:", freed)
	_ = images.CleanUpPod(ctx, nodekit.EndArgs{UID: pod.UID})
	freed, _ = images.ReclaimUnused(ctx)
	fmt.Println("bytes freed after it:", freed)
	// Output:
	// Never: Container image "example.com/web:1" is not present with pull policy of Never
	// IfNotPresent: <nil>
	// bytes freed beside the pod: 0
	// bytes freed after it: 1048576
}
