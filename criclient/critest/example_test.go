package critest_test

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
)

// The runtime makes a sandbox, but its reply is lost. Does the code under test
// find the sandbox, or try to make it again?
func Example() {
	runtime := critest.Start(critest.Options{})
	defer runtime.Close()
	critest.After(runtime, func(context.Context, *runtimeapi.RunPodSandboxRequest) error {
		return status.Error(codes.Unavailable, "the reply was lost")
	})

	client := runtime.Client()
	for range 2 {
		_, err := client.RuntimeService().RunPodSandbox(context.Background(), &runtimeapi.RunPodSandboxRequest{
			Config: &runtimeapi.PodSandboxConfig{Metadata: &runtimeapi.PodSandboxMetadata{Name: "web", Namespace: "default", Uid: "1"}},
		})
		fmt.Printf("%.48s\n", status.Convert(err).Message())
	}
	fmt.Println(runtime.Calls("RunPodSandbox"), "calls,", len(runtime.Sandboxes()), "sandbox")
	// Output:
	// the reply was lost
	// failed to reserve sandbox name "web_default_1_0"
	// 2 calls, 1 sandbox
}
