//go:build e2e

package cpu

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// waitOwner waits until the running agent says that the pod has the node's last CPU.
func (n staticNode) waitOwner(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	client := n.podResources(t)
	testbed.Eventually(t, "the agent to know of the exclusive CPU", func(ctx context.Context) error {
		got, err := client.Get(ctx, &podresourcesapi.GetPodResourcesRequest{PodName: pod.Name, PodNamespace: pod.Namespace})
		if err == nil && fmt.Sprint(got.PodResources.Containers[0].CpuIds) != fmt.Sprint(n.last.List()) {
			return fmt.Errorf("it says %v", got)
		}
		return err
	})
	waitCPUs(t, pod, n.last)
}

func (n staticNode) state(t *testing.T) string {
	t.Helper()
	data, err := os.ReadFile(n.stateFile())
	check.Must(t, err)
	return string(data)
}

func TestExclusiveCPUSurvivesASwitchOfAgents(t *testing.T) {
	t.Parallel()
	node := newStaticNode(t, true)
	node.StartKubelet(t)
	node.WaitReady(t)
	shared := node.CreatePod(t, testbed.NewPod("shared", testbed.Idle("main")))
	first := node.CreatePod(t, testbed.NewPod("first", withOneCPU(testbed.Idle("main"))))
	requireNoRestart(t, shared, first)
	kubelets := node.state(t)
	t.Logf("the kubelet wrote %s", kubelets)

	node.StopAgent(t)
	node.StartAgent(t)
	node.waitOwner(t, first)
	waitCPUs(t, shared, node.reserved)
	requireNoRestart(t, shared, first)
	if state := node.state(t); state != kubelets {
		t.Errorf("the state file changed from\n%s to\n%s", kubelets, state)
	}

	// For the way back, the assignment and its checksum are the agent's own work.
	first.Delete(t)
	first.WaitGone(t)
	second := node.CreatePod(t, testbed.NewPod("second", withOneCPU(testbed.Idle("main"))))
	second.WaitReady(t)
	node.KillAgent(t)
	agents := node.state(t)
	if !strings.Contains(agents, string(second.UID)) {
		t.Fatalf("the state file lacks %s: %s", second.UID, agents)
	}
	node.StartKubelet(t)
	node.waitOwner(t, second)
	waitCPUs(t, shared, node.reserved)
	node.CreatePod(t, testbed.NewPod("late", testbed.Idle("main"))).WaitReady(t)
	requireNoRestart(t, shared, second)
	if state := node.state(t); state != agents {
		t.Errorf("the state file changed from\n%s to\n%s", agents, state)
	}
}

func TestStateNeedsNoHandEdit(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet does not start until its state file is removed")
	node := newStaticNode(t, true)
	setPolicy := func(name string) {
		node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.CPUManagerPolicy = name })
	}
	setPolicy("none")
	node.StartKubelet(t)
	node.WaitReady(t)
	shared := node.CreatePod(t, testbed.NewPod("shared", testbed.Idle("main")))
	owner := node.CreatePod(t, testbed.NewPod("owner", withOneCPU(testbed.Idle("main"))))
	requireNoRestart(t, shared, owner)
	kubelets := node.state(t)

	t.Log("from none to static")
	node.StopAgent(t)
	setPolicy("static")
	node.StartAgent(t)
	node.waitOwner(t, owner)
	waitQuota(t, owner, "max")
	waitCPUs(t, shared, node.reserved)
	owner.WaitEvent(t, "ExclusiveCPUsAssigned")

	t.Log("with a truncated file")
	node.KillAgent(t)
	whole := node.state(t)
	check.Must(t, os.Truncate(node.stateFile(), 40))
	node.StartAgent(t)
	node.waitOwner(t, owner)
	waitCPUs(t, shared, node.reserved)
	node.waitState(t, whole)
	if aside, err := os.ReadFile(node.stateFile() + ".damaged"); string(aside) != whole[:40] {
		t.Errorf("the damaged file was not set aside: %q, %v", aside, err)
	}

	t.Log("from static to none")
	node.StopAgent(t)
	setPolicy("none")
	node.StartAgent(t)
	waitCPUs(t, owner, node.all)
	waitQuota(t, owner, "100000")
	waitCPUs(t, shared, node.all)
	owner.WaitEvent(t, "ExclusiveCPUsLost")
	node.waitState(t, kubelets)
	requireNoRestart(t, shared, owner)
}

func (n staticNode) waitState(t *testing.T, want string) {
	t.Helper()
	testbed.Eventually(t, "the state file to be "+want, func(context.Context) error {
		got, err := os.ReadFile(n.stateFile())
		if err == nil && string(got) != want {
			return fmt.Errorf("it is %s", got)
		}
		return err
	})
}
