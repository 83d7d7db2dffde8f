package testbed_test

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func ExampleSummary() {
	pod := testbed.NewPod("web", testbed.WebServer("web"))
	pod.Status = v1.PodStatus{
		Phase:      v1.PodRunning,
		PodIP:      "10.201.1.2",
		Conditions: []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}},
		ContainerStatuses: []v1.ContainerStatus{
			{Name: "web", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}, RestartCount: 2},
		},
	}
	fmt.Println(testbed.Summary(pod))
	// Output: Running, ready, 10.201.1.2: web running (2 restarts)
}
