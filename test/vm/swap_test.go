//go:build e2e

package vm

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// It is not parallel, because swap is the whole machine's.
func TestOnlyLimitedSwapLetsAPodOutgrowItsMemory(t *testing.T) {
	// A RAM disk takes each page at once. The kernel kills a pod whose pages wait for a slower one.
	testbed.GuestShell(t, "modprobe brd rd_nr=1 rd_size=$((2 << 20)); mkswap /dev/ram0; swapon /dev/ram0")
	t.Cleanup(func() { testbed.GuestShell(t, "swapoff /dev/ram0; rmmod brd") })
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	for behaviour, want := range map[string]v1.PodPhase{"NoSwap": v1.PodFailed, "LimitedSwap": v1.PodSucceeded} {
		node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.MemorySwap.SwapBehavior = behaviour })
		node.StartAgent(t)
		// Its share of the swap is half of its request.
		spec := testbed.NewPod(strings.ToLower(behaviour), testbed.Sized(testbed.Shell("main", "dd if=/dev/zero of=/dev/null bs=72M count=1"), "memory=60Mi", "memory=64Mi"))
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
		ended := node.CreatePod(t, spec).Wait(t, "ended", func(pod *v1.Pod) bool {
			return pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
		})
		check.Equal(t, "the phase under "+behaviour, ended.Status.Phase, want)
		if behaviour == "LimitedSwap" {
			checkUsageFigures(t, node)
		}
		node.StopAgent(t)
	}
}
