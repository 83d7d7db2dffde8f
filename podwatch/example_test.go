package podwatch_test

import (
	"context"
	"fmt"
	"log"
	"os"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/podwatch"
)

func Example() {
	pods, err := podwatch.New(podwatch.Options{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go pods.Run(ctx) //nolint:errcheck // Without a socket it can't fail.

	_ = pods.Put(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "job", UID: "1"}, Status: v1.PodStatus{Phase: v1.PodPending}})
	for event := range pods.Watch(ctx, nil) {
		if event.Pod != nil {
			fmt.Println(event.Type, event.Pod.Name, event.Pod.Status.Phase)
		}
		switch event.Type {
		case podwatch.Added:
			_ = pods.SetStatus("1", &v1.PodStatus{Phase: v1.PodSucceeded})
		case podwatch.Modified:
			_ = pods.Forget("1")
		case podwatch.Deleted:
			return
		}
	}
	// Output:
	// ADDED job Pending
	// MODIFIED job Succeeded
	// DELETED job Succeeded
}

func ExampleFollow() {
	// The agent, whose root directory is usually /var/lib/kubelet.
	root, _ := os.MkdirTemp("", "agent")
	defer os.RemoveAll(root)
	pods, err := podwatch.New(podwatch.Options{Socket: podwatch.SocketPath(root)})
	if err != nil {
		log.Fatal(err)
	}
	_ = pods.Put(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "etcd", UID: "1"}})
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go pods.Run(ctx) //nolint:errcheck // An agent would report it.

	// Another program on the node.
	for event, err := range podwatch.Follow(ctx, podwatch.SocketPath(root)) {
		if err != nil {
			continue // The agent is away, and Follow tries again.
		}
		if event.Type == podwatch.Synced {
			break
		}
		fmt.Println(event.Type, event.Pod.Name)
	}
	// Output: ADDED etcd
}
