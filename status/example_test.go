package status_test

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/status"
)

// A provider that runs pods as batch jobs says only what it sees of them.
func ExampleCompute() {
	pod := &v1.Pod{Spec: v1.PodSpec{RestartPolicy: v1.RestartPolicyNever, Containers: []v1.Container{{Name: "train"}}}}
	job := nodekit.ContainerID{Runtime: "slurm", ID: "4711"}

	var current *v1.PodStatus
	for _, seen := range [][]nodekit.ContainerState{
		nil,
		{{ID: job, Name: "train", Phase: nodekit.ContainerRunning}},
		{{ID: job, Name: "train", Phase: nodekit.ContainerExited, ExitCode: 3}},
	} {
		current = status.Compute(status.Input{Pod: pod, Previous: current, State: &nodekit.PodState{Containers: seen}, Now: time.Now()})
		fmt.Println(current.Phase, "ready:", current.ContainerStatuses[0].Ready)
	}
	fmt.Println(current.ContainerStatuses[0].State.Terminated.Reason)
	// Output:
	// Pending ready: false
	// Running ready: true
	// Failed ready: false
	// Error
}

// A manager needs a client and a watch of the node's pods, and nothing else.
func ExampleManager() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	client := fake.NewClientset().CoreV1()
	manager, _ := status.New(client, status.Options{})
	go manager.Run(ctx) //nolint:errcheck // It fails only if it is running already.

	// A real agent uses an informer, which outlasts a broken connection.
	changes, _ := client.Pods("").Watch(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=wasm-1"})
	defer changes.Stop()
	_, _ = client.Pods("default").Create(ctx, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web", UID: "1"},
		Spec:       v1.PodSpec{NodeName: "wasm-1", Containers: []v1.Container{{Name: "web"}}},
	}, metav1.CreateOptions{})

	for change := range changes.ResultChan() {
		pod := change.Object.(*v1.Pod)
		manager.Observe(pod) // Or Forget, once it is deleted.
		if pod.Status.Phase == v1.PodRunning {
			fmt.Println(pod.Name, "runs as", pod.Status.ContainerStatuses[0].ContainerID)
			break
		}
		state := &nodekit.PodState{Containers: []nodekit.ContainerState{
			{ID: nodekit.ContainerID{Runtime: "wasm", ID: "7"}, Name: "web", Phase: nodekit.ContainerRunning},
		}}
		manager.SetStatus(pod, status.Compute(status.Input{Pod: pod, Previous: manager.Status(pod.UID), State: state, Now: time.Now()}))
	}
	// Output: web runs as wasm://7
}
