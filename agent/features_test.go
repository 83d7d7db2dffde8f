package agent_test

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/nodedeclaredfeatures/features"
	"k8s.io/component-helpers/nodedeclaredfeatures/types"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func startWithout(t *testing.T, dropped ...string) (*agenttest.Node, *agent.Builder) {
	node := agenttest.New(t)
	var parts *agent.Builder
	check.Must(t, node.TryStart(t, setUp(func(b *agent.Builder) {
		parts = b
		for _, hook := range dropped {
			b.DropHook(hook)
		}
	})))
	return node, parts
}

func TestDeclaredFeaturesFollowTheHooks(t *testing.T) {
	_, parts := startWithout(t)
	declared := parts.Node.Node().Status.DeclaredFeatures
	check.Equal(t, "the features", declared, []string{
		"DRANodeAllocatableResources", "DRAOptionalNodeOperations", "InPlacePodLevelResourcesVerticalScaling",
		"InPlacePodVerticalScalingInitContainers", "RestartAllContainersOnContainerExits",
	})
	for _, name := range declared {
		if !slices.ContainsFunc(features.AllFeatures, func(f types.Feature) bool { return f.Name() == name }) {
			t.Errorf("no scheduler knows %s", name)
		}
	}

	node, parts := startWithout(t, agent.ClaimsHook, agent.AllocationHook, agent.UserNamespacesHook)
	check.Equal(t, "those without the hooks", parts.Node.Node().Status.DeclaredFeatures, []string{"RestartAllContainersOnContainerExits"})
	pod := newPod("web")
	pod.Spec.HostUsers = new(false)
	node.Create(t, pod)
	check.Contains(t, "the refusal", node.WaitPhase(t, "web", v1.PodFailed).Message, "spec.hostUsers")
}
