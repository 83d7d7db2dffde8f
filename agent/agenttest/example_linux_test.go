package agenttest_test

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
)

func ExampleStart() {
	var t *testing.T // the test's own

	node := agenttest.Start(t, agent.Options{Hooks: []nodekit.Hook{rackLabel("7")}})
	node.Create(t, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: "app:1"}}},
	})
	node.WaitReady(t, "web")
	node.Restart(t)
	if containers := node.Runtime.Containers(); len(containers) != 1 {
		t.Errorf("after a restart of the agent, there are %d containers", len(containers))
	}
}
