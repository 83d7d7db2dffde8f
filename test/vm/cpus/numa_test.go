//go:build e2e

package cpus

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

var numaSequences = flag.Int("numa-sequences", 1, "how many sequences of pods TestNUMAChoicesAreTheKubelets gives to both agents")

var numaDevices = []string{"n0-a", "n0-b", "n1-a", "n1-b", "n1-c"}

// numaNode runs one agent after another.
type numaNode struct {
	*testing.T
	*testbed.Node
}

// This is not parallel, because nodes share the device plugins' directory.
func TestNUMAChoicesAreTheKubelets(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	t.Cleanup(func() { check.Must(t, os.Remove(zeroplugin.Checkpoint)) })
	n := numaNode{t, testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicy, c.ReservedSystemCPUs = "static", "0"
		c.MemoryManagerPolicy, c.KubeReserved = "Static", map[string]string{"memory": "100Mi"}
		c.EvictionHard = map[string]string{"memory.available": "10Mi"}
		c.ReservedMemory = []kubeletconfig.MemoryReservation{{NumaNode: 0, Limits: testbed.Resources("", "memory=110Mi").Limits}}
	}})}
	zeroplugin.Start(t, zeroplugin.Options{IDs: numaDevices})

	for seed := range *numaSequences {
		policy := []string{"single-numa-node", "best-effort", "restricted", "none"}[seed%4]
		scope := []string{"container", "pod"}[(seed+seed/4)%2]
		n.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
			c.TopologyManagerPolicy, c.TopologyManagerScope = policy, scope
		})
		n.removeState()
		n.changeTo(n.StartKubelet)
		// Each agent takes over the other's pods, and with them its state files.
		want := n.play(seed, "kubelet", n.StartAgent)
		got := n.play(seed, "agent", n.StartKubelet)
		n.StopAgent(t)
		t.Logf("sequence %d, %s by %s:\n%s", seed, policy, scope, strings.Join(want, "\n"))
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("sequence %d (-kubelet +agent):\n%s", seed, diff)
		}
	}
	if damaged, _ := filepath.Glob(filepath.Join(n.RootDir, "*.damaged")); len(damaged) > 0 {
		t.Errorf("the kubelet's %q were taken for damaged", damaged)
	}
}

// removeState is for an empty node. A kubelet that has just started may still count what deleted pods had.
func (n numaNode) removeState() {
	for _, file := range []string{filepath.Join(n.RootDir, "cpu_manager_state"), filepath.Join(n.RootDir, "memory_manager_state"), zeroplugin.Checkpoint} {
		check.Must(n.T, os.RemoveAll(file))
	}
}

// changeTo starts an agent, and waits until it has the devices.
func (n numaNode) changeTo(start func(testbed.TB)) {
	start(n.T)
	zeroplugin.WaitRegistered(n.T, n.Node, len(numaDevices))
	zeroplugin.WaitOffered(n.T, n.Node, len(numaDevices), len(numaDevices))
	n.WaitReady(n.T)
}

// play creates a sequence of pods, and returns what became of each. The next agent then removes them.
func (n numaNode) play(seed int, agent string, next func(testbed.TB)) (outcomes []string) {
	dice := rand.New(rand.NewPCG(uint64(seed), 17))
	var pods []*testbed.Pod
	for i := range 6 {
		pod := n.CreatePod(n.T, randomPod(dice, fmt.Sprint(agent, "-", seed, "-", i)))
		pod.Wait(n.T, "to be admitted or refused", func(pod *v1.Pod) bool { return pod.Status.StartTime != nil || pod.Status.Phase == v1.PodFailed })
		pods = append(pods, pod)
	}
	for _, pod := range pods {
		outcomes = append(outcomes, n.outcomeOf(pod))
	}
	n.StopAgent(n.T)
	n.changeTo(next)
	for i, pod := range pods {
		check.Equal(n.T, pod.Name+" under the next agent", n.outcomeOf(pod), outcomes[i])
		pod.DeleteWithGrace(n.T, 1)
	}
	for _, pod := range pods {
		pod.WaitGone(n.T)
	}
	return outcomes
}

func randomPod(dice *rand.Rand, name string) *v1.Pod {
	pod := testbed.NewPod(name)
	for i := range 1 + dice.IntN(4)/3 {
		cpus := []string{"100m", "1", "1", "2", "3"}[dice.IntN(5)]
		memory := []string{"64Mi", "64Mi", "400Mi", "1100Mi"}[dice.IntN(4)]
		c := testbed.Sized(testbed.Idle(fmt.Sprint("c", i)), "", "cpu="+cpus+",memory="+memory)
		if devices := []int{0, 1, 1, 2}[dice.IntN(4)]; devices > 0 {
			c = zeroplugin.Ask(c, devices)
		}
		pod.Spec.Containers = append(pod.Spec.Containers, c)
	}
	return pod
}

// outcomeOf says what a pod asked for, and why it was refused or what the kernel gives it.
func (n numaNode) outcomeOf(p *testbed.Pod) string {
	pod := p.Wait(n.T, "to be ready or refused", func(pod *v1.Pod) bool { return testbed.IsReady(pod) || pod.Status.Phase == v1.PodFailed })
	var parts []string
	for _, c := range pod.Spec.Containers {
		limits := c.Resources.Limits
		part := fmt.Sprintf("cpu=%s memory=%s devices=%s", limits.Cpu(), limits.Memory(), limits.Name(zeroplugin.Resource, ""))
		if pod.Status.Phase != v1.PodFailed {
			cgroup := n.ContainerCgroup(pod, c.Name)
			part += " on mems " + cgroup.Read(n.T, "cpuset.mems.effective")
			if limits.Cpu().MilliValue() >= 1000 {
				part += ", cpus " + cgroup.Read(n.T, "cpuset.cpus.effective")
			}
			devices, _ := filepath.Glob("/proc/" + strings.Fields(cgroup.Read(n.T, "cgroup.procs"))[0] + "/root/dev/n[01]-*")
			for _, path := range devices {
				part += ", " + filepath.Base(path)
			}
		}
		parts = append(parts, part)
	}
	return strings.TrimSpace(strings.Join(parts, "; ") + " " + pod.Status.Reason)
}
