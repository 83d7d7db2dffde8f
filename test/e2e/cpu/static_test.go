//go:build e2e

package cpu

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestExclusiveCPUComesAndGoes(t *testing.T) {
	t.Parallel()
	node := newStaticNode(t, false)
	shared := node.CreatePod(t, testbed.NewPod("shared", testbed.Idle("main")))
	shared.WaitReady(t)
	waitCPUs(t, shared, node.all)

	// The node has one CPU to give, so the init container must lend its own.
	spec := testbed.NewPod("owner", withOneCPU(testbed.Idle("main")))
	spec.Spec.InitContainers = []v1.Container{withOneCPU(testbed.Shell("setup", "grep Cpus_allowed_list /proc/self/status | cut -f2"))}
	owner := node.CreatePod(t, spec)
	owner.WaitReady(t)
	if got := strings.TrimSpace(owner.Logs(t, "setup")); got != node.last.String() {
		t.Errorf("the init container ran on CPUs %s, want %s", got, node.last)
	}
	waitCPUs(t, owner, node.last)
	waitQuota(t, owner, "max")
	waitCPUs(t, shared, node.reserved)

	client, ids := node.podResources(t), []int64{int64(node.last.List()[0])}
	want := []*podresourcesapi.PodResources{
		{Name: "owner", Namespace: owner.Namespace, Containers: []*podresourcesapi.ContainerResources{{Name: "main", CpuIds: ids}}},
		{Name: "shared", Namespace: owner.Namespace, Containers: []*podresourcesapi.ContainerResources{{Name: "main"}}},
	}
	list, err := client.List(t.Context(), &podresourcesapi.ListPodResourcesRequest{})
	check.Must(t, err)
	slices.SortFunc(list.PodResources, func(a, b *podresourcesapi.PodResources) int { return strings.Compare(a.Name, b.Name) })
	if diff := cmp.Diff(want, list.PodResources, protocmp.Transform()); diff != "" {
		t.Errorf("List (-want +got):\n%s", diff)
	}
	one, err := client.Get(t.Context(), &podresourcesapi.GetPodResourcesRequest{PodName: "owner", PodNamespace: owner.Namespace})
	check.Must(t, err)
	if diff := cmp.Diff(want[0], one.PodResources, protocmp.Transform()); diff != "" {
		t.Errorf("Get (-want +got):\n%s", diff)
	}
	allocatable, err := client.GetAllocatableResources(t.Context(), &podresourcesapi.AllocatableResourcesRequest{})
	check.Must(t, err)
	if !slices.Equal(allocatable.CpuIds, ids) {
		t.Errorf("allocatable CPUs are %v, want %v", allocatable.CpuIds, ids)
	}

	owner.Delete(t)
	owner.WaitGone(t)
	waitCPUs(t, shared, node.all)
	requireNoRestart(t, shared)
}

// An owner's first act is to look at its neighbours: one that has long been running, and
// some that start at the same time.
func TestNeighboursLeaveFirst(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet moves running containers up to 10 s later")
	node := newStaticNode(t, false)
	neighbour := func(name string) *testbed.Pod {
		return node.CreatePod(t, testbed.NewPod(name, testbed.Shell("main", ": is-a-neighbour; "+testbed.IdleScript)))
	}
	neighbours := []*testbed.Pod{neighbour("old")}
	neighbours[0].WaitReady(t)
	for i := range 3 {
		neighbours = append(neighbours, neighbour(fmt.Sprint("new-", i)))
	}
	neighbours[1].WaitEvent(t, "Created")

	// With -s, since any process of the node may end between the listing and the reading.
	const look = `for p in $(grep -sl 'is-a-neighbou[r]' /proc/[0-9]*/cmdline); do grep -s Cpus_allowed_list ${p%/*}/status; done | cut -f2 | sort -u; echo done; `
	spec := testbed.NewPod("owner", withOneCPU(testbed.Shell("main", look+testbed.IdleScript)))
	spec.Spec.HostPID = true
	owner := node.CreatePod(t, spec)
	owner.WaitReady(t)
	var seen string
	testbed.Eventually(t, "the owner to have looked", func(context.Context) error {
		var done bool
		if seen, done = strings.CutSuffix(strings.TrimSpace(owner.Logs(t, "main")), "done"); !done {
			return fmt.Errorf("it has printed %q", seen)
		}
		return nil
	})
	if seen = strings.TrimSpace(seen); seen != node.reserved.String() {
		t.Errorf("when the owner of CPU %s started, its neighbours could run on %q", node.last, seen)
	}
	for _, pod := range neighbours {
		waitCPUs(t, pod, node.reserved)
	}
}

func TestStrictReservationKeepsASharedCPU(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet lets the shared pool run empty")
	node := newStaticNode(t, true)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicyOptions = map[string]string{"strict-cpu-reservation": "true"}
	})
	node.StartAgent(t)
	shared := node.CreatePod(t, testbed.NewPod("shared", testbed.Idle("main")))
	status := node.CreatePod(t, testbed.NewPod("greedy", withOneCPU(testbed.Idle("main")))).WaitPhase(t, v1.PodFailed).Status
	for _, part := range []string{"spec.containers[0] (main) asks for 1 CPU", "no CPU for the containers that share", fmt.Sprintf("Free: 1 CPU (%s)", node.last)} {
		if status.Reason != "UnexpectedAdmissionError" || !strings.Contains(status.Message, part) {
			t.Errorf("the refusal %s: %q lacks %q", status.Reason, status.Message, part)
		}
	}
	waitCPUs(t, shared, node.last)
}

func TestBadOptionsStopTheAgent(t *testing.T) {
	t.Parallel()
	node := newStaticNode(t, true)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicyOptions = map[string]string{"full-pcpus": "true"}
	})
	if output := node.FailToStartAgent(t); !strings.Contains(output, "full-pcpus") {
		t.Errorf("the agent did not name the option:\n%s", output)
	}
}
