package lifecycle_test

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
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
)

// greeter is a hook that takes part in one step.
type greeter struct{}

func (greeter) HookName() string { return "greeter" }

func (greeter) BeforeContainerStart(_ context.Context, args nodekit.StartArgs) error {
	fmt.Println("starting", args.Container.Name)
	return nil
}

func Example() {
	fake := critest.Start(critest.Options{Images: []string{"app"}})
	defer fake.Close()
	dir, _ := os.MkdirTemp("", "node")
	defer os.RemoveAll(dir)
	runtime, _ := criruntime.New(fake.Client(), criruntime.Options{RootDir: dir, PodLogsDir: dir, LogLinksDir: dir})

	pods := store.New()
	statuses, _ := status.New(nil, status.Options{Store: pods}) // with no API server
	manager, _ := lifecycle.New(pods, runtime, statuses, lifecycle.Options{Hooks: []nodekit.Hook{greeter{}}})

	ctx, stop := context.WithCancel(context.Background())
	pods.Subscribe(func(_, pod *nodekit.PodSnapshot) {
		if pod.Status != nil && pod.Status.Phase == v1.PodRunning {
			stop()
		}
	})
	pods.Put(nodekit.SourceAPI, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "1"},
		Spec: v1.PodSpec{
			InitContainers: []v1.Container{{Name: "proxy", Image: "app", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}},
			Containers:     []v1.Container{{Name: "server", Image: "app"}},
		},
	})
	_ = manager.Run(ctx)
	fmt.Println(pods.Get("1").Status.Phase)
	// Output:
	// starting proxy
	// starting server
	// Running
}
