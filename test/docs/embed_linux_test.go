package docs_test

import (
	"context"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
)

type ownedOnly struct{}

func (ownedOnly) HookName() string { return "owned-only" }

func (ownedOnly) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	if args.Pod.Labels["example.com/team"] == "" {
		return &nodekit.RefusalError{Reason: "Unowned", Message: "metadata.labels has no example.com/team"}
	}
	return nil
}

func main() { agent.Main(agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}}) }

func Example_main() { main() }

func TestVendorsHook(t *testing.T) {
	stray := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "stray"}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: "web"}}}}

	node := agenttest.Start(t, agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}})
	node.Create(t, stray)
	if status := node.WaitPhase(t, "stray", v1.PodFailed); status.Reason != "Unowned" {
		t.Errorf("the pod failed with %s", status.Reason)
	}
}
