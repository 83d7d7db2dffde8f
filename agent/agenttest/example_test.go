package agenttest_test

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent/agenttest"
)

// rackLabel is a hook that tells each container where it runs.
type rackLabel string

func (rackLabel) HookName() string { return "rack" }

func (r rackLabel) ConfigureContainer(_ context.Context, args nodekit.ContainerArgs) error {
	args.Options.Env = append(args.Options.Env, nodekit.EnvVar{Name: "RACK", Value: string(r)})
	return nil
}

func ExampleCheckHook() {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: "app:1"}}}}
	newHook := func() (nodekit.Hook, error) { return rackLabel("7"), nil }
	fmt.Println(agenttest.CheckHook(context.Background(), newHook, pod))
	// Output: <nil>
}
