//go:build e2e

package cpu

import (
	"os"
	"strings"
	"testing"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMemoryQoSSaysWhenItIsUnsupported(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "kubelet 1.34 has no memoryReservationPolicy")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.MemoryReservationPolicy = kubeletconfig.TieredReservationMemoryReservationPolicy
	}})
	node.CreatePod(t, testbed.NewPod("pod", withOneCPU(testbed.Idle("main")))).WaitReady(t)
	_, noV2 := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	if said := strings.Contains(node.AgentLog(t), "memory QoS needs cgroup v2"); said != (noV2 != nil) {
		t.Errorf("the agent said so: %v; looking for cgroup v2 gave: %v", said, noV2)
	}
}
