package criclient_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

func Example() {
	ctx := context.Background()
	runtime := critest.Start(critest.Options{})
	defer runtime.Close()

	// For a real runtime: criclient.New("unix:///run/containerd/containerd.sock", criclient.Options{})
	client, err := criclient.New(critest.Endpoint, criclient.Options{Dial: runtime.Dial})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	driver, err := client.CgroupDriver(ctx, criclient.Systemd)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("cgroup driver:", driver)

	_, err = client.RuntimeService().RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{
		Config: &runtimeapi.PodSandboxConfig{Metadata: &runtimeapi.PodSandboxMetadata{Name: "web", Namespace: "default", Uid: "1"}},
	})
	if err != nil {
		log.Fatal(err)
	}

	for sandbox, err := range client.Sandboxes(ctx, nil) {
		switch {
		case errors.Is(err, criclient.ErrPartialList):
			fmt.Println("there may be more, so clean nothing up")
		case err != nil:
			log.Fatal(err)
		default:
			fmt.Println(sandbox.GetMetadata().GetName(), sandbox.GetState())
		}
	}
	// Output:
	// cgroup driver: cgroupfs
	// web SANDBOX_READY
}

func ExampleClient_Events() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	runtime := critest.Start(critest.Options{})
	defer runtime.Close()
	sandbox := runtime.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "web", Uid: "1"},
	}, runtimeapi.PodSandboxState_SANDBOX_READY)

	for event := range runtime.Client().Events(ctx) {
		switch event.Type {
		case criclient.Interrupted:
			fmt.Println("start polling:", event.Err)
		case criclient.Relist:
			fmt.Println("list everything, and stop polling")
			if err := runtime.KillSandbox(sandbox); err != nil {
				log.Fatal(err)
			}
		default:
			fmt.Println(event.Type, "in pod", event.PodUID)
			cancel()
		}
	}
	// Output:
	// list everything, and stop polling
	// Stopped in pod 1
}
