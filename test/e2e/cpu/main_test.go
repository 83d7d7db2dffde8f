//go:build e2e

// Package cpu tests exclusive CPUs and the PodResources API, as far as any host with two CPUs
// allows. What needs NUMA, SMT or hotplug is in test/vm/cpus.
package cpu

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// staticNode has the static policy, with every CPU reserved but the last.
type staticNode struct {
	*testbed.Node
	all, reserved, last cpuset.CPUSet
}

func newStaticNode(t *testing.T, stopped bool) staticNode {
	t.Helper()
	online, err := os.ReadFile("/sys/devices/system/cpu/online")
	check.Must(t, err)
	var n staticNode
	n.all, err = cpuset.Parse(strings.TrimSpace(string(online)))
	check.Must(t, err)
	if n.all.Size() < 2 {
		t.Fatal("these tests need two CPUs")
	}
	n.last = cpuset.New(n.all.List()[n.all.Size()-1])
	n.reserved = n.all.Difference(n.last)
	n.Node = testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: stopped, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicy, c.ReservedSystemCPUs = "static", n.reserved.String()
	}})
	return n
}

func (n staticNode) stateFile() string { return filepath.Join(n.RootDir, "cpu_manager_state") }

func (n staticNode) podResources(t *testing.T) podresourcesapi.PodResourcesListerClient {
	t.Helper()
	conn, err := grpc.NewClient("unix://"+filepath.Join(n.RootDir, "pod-resources/kubelet.sock"),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	check.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	return podresourcesapi.NewPodResourcesListerClient(conn)
}

// withOneCPU makes a container fit for an exclusive CPU.
func withOneCPU(c v1.Container) v1.Container {
	return testbed.Sized(c, "", "cpu=1,memory=64Mi")
}

// waitCPUs waits until the kernel confines the container "main" to exactly those CPUs.
func waitCPUs(t *testing.T, pod *testbed.Pod, want cpuset.CPUSet) {
	t.Helper()
	waitOutput(t, pod, "awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status", want.String())
}

// waitQuota waits for the CFS quota of the container "main" in microseconds, or "max".
func waitQuota(t *testing.T, pod *testbed.Pod, want string) {
	t.Helper()
	waitOutput(t, pod, "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null | sed 's/-1/max/; s/ .*//'", want)
}

func waitOutput(t *testing.T, pod *testbed.Pod, script, want string) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("%s to have %s", pod, want), func(context.Context) error {
		got, err := testbed.SharedCluster(t).TryKubectl(t, "", "exec", pod.Name, "-c", "main", "--", "sh", "-c", script)
		if got = strings.TrimSpace(got); err == nil && got != want {
			return fmt.Errorf("it has %q", got)
		}
		return err
	})
}

func requireNoRestart(t *testing.T, pods ...*testbed.Pod) {
	t.Helper()
	for _, pod := range pods {
		if status := testbed.ContainerStatus(pod.WaitReady(t), "main"); status.RestartCount != 0 {
			t.Errorf("%s was restarted", pod)
		}
	}
}
