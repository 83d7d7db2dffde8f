package criruntime_test

import (
	"context"
	"fmt"
	"os"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// Package pod/lifecycle makes these calls for you.
func Example() {
	ctx := context.Background()
	containerd := critest.Start(critest.Options{Images: []string{"nginx"}})
	defer containerd.Close()
	dir, _ := os.MkdirTemp("", "node")
	defer os.RemoveAll(dir)

	runtime, _ := criruntime.New(containerd.Client(), criruntime.Options{RootDir: dir, PodLogsDir: dir, LogLinksDir: dir})
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "1"}}
	sandbox := lifecycle.SandboxSpec{Pod: pod, Options: &nodekit.SandboxOptions{}}
	_ = runtime.RunSandbox(ctx, sandbox)
	state, _ := runtime.ObservePod(ctx, pod.UID)

	id, _ := runtime.CreateContainer(ctx, lifecycle.ContainerSpec{
		SandboxID: state.ReadySandbox().ID, Sandbox: sandbox,
		Container: &v1.Container{Name: "nginx", Image: "nginx"},
		Options:   &nodekit.ContainerOptions{Image: nodekit.Image{Ref: "nginx"}},
	})
	_ = runtime.StartContainer(ctx, id)
	state, _ = runtime.ObservePod(ctx, pod.UID)
	fmt.Println(state.Newest("nginx").Phase)
	// Output: Running
}
