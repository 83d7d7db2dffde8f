//go:build e2e

package cgroup

import (
	"os"
	"path"
	"regexp"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestReservationsAndPodSettings(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	system, kube := node.NewCgroup(t, "system"), node.NewCgroup(t, "kube")
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.SystemReserved, c.SystemReservedCgroup = map[string]string{"cpu": "250m", "memory": "256Mi", "pid": "100"}, string(system)
		c.KubeReserved, c.KubeReservedCgroup = map[string]string{"cpu": "500m", "memory": "128Mi"}, string(kube)
		c.EnforceNodeAllocatable = []string{"pods", "system-reserved", "kube-reserved-compressible"}
		c.PodPidsLimit = new(int64(64))
		c.CPUCFSQuotaPeriod = &metav1.Duration{Duration: 50 * time.Millisecond}
		c.FeatureGates["CustomCPUCFSQuotaPeriod"] = true
	})
	node.StartAgent(t)
	capacity := node.WaitReady(t).Status.Capacity

	// The eviction threshold lowers allocatable, but not this limit.
	kubepods := node.QOSCgroup(v1.PodQOSGuaranteed)
	kubepods.Wait(t, all(shares(int(capacity.Cpu().MilliValue()-750)*1024/1000), memory(capacity.Memory().Value()-384*mi)))
	if limit := kubepods.Read(t, "pids.max"); limit == "max" {
		t.Error("kubepods has no limit on processes")
	}
	system.Check(t, all(shares(256), memory(256*mi), map[string]string{"pids.max": "100"}))
	kube.Check(t, all(shares(512), memory(none)))
	node.QOSCgroup(v1.PodQOSBestEffort).Check(t, shares(2))

	first := node.CreatePod(t, testbed.NewPod("first", idle("a", "cpu=100m", "cpu=400m")))
	node.CreatePod(t, testbed.NewPod("second", idle("a", "cpu=400m", ""))).WaitReady(t)
	ready := first.WaitReady(t)
	node.PodCgroup(ready).Check(t, all(quota(20000, 50000), map[string]string{"pids.max": "64"}))
	node.ContainerCgroup(ready, "a").Check(t, quota(20000, 50000))
	burstable := node.QOSCgroup(v1.PodQOSBurstable)
	burstable.Wait(t, all(shares(512), memory(none)))
	first.Delete(t)
	burstable.Wait(t, shares(409))
}

// On cgroup v1 a cpuset begins empty unless its parent says otherwise, and is slow to fill on a crowded node.
func TestNewCgroupsBeginWithTheirParentsCPUs(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "it fills each cpuset after making it")
	if testbed.IsCgroupV2() {
		return // There an empty cpuset has its parent's CPUs.
	}
	node := testbed.SharedNode(t)
	const file = "cpuset.cpus"
	for _, class := range []v1.PodQOSClass{v1.PodQOSGuaranteed, v1.PodQOSBurstable, v1.PodQOSBestEffort} {
		parent := node.QOSCgroup(class)
		child := parent + "/new"
		dir := path.Dir(child.File(file))
		check.Must(t, os.Mkdir(dir, 0o755))
		child.Check(t, map[string]string{file: parent.Read(t, file)})
		check.Must(t, os.Remove(dir))
	}
}

func TestNothingEnforced(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.SystemReserved = map[string]string{"memory": "256Mi"}
		c.EnforceNodeAllocatable = []string{"none"}
		c.CPUCFSQuota = new(false)
	}})
	node.QOSCgroup(v1.PodQOSGuaranteed).Wait(t, memory(node.Object(t).Status.Capacity.Memory().Value()))
	ready := node.CreatePod(t, testbed.NewPod("pod", idle("a", "", "cpu=100m,memory=64Mi"))).WaitReady(t)
	node.PodCgroup(ready).Check(t, all(shares(102), quota(none, 100000), memory(64*mi)))
	node.ContainerCgroup(ready, "a").Check(t, quota(none, 100000))
}

func TestTakeoverFromTheKubelet(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	node.StartKubelet(t)
	node.WaitReady(t)
	kept := node.CreatePod(t, testbed.NewPod("kept", idle("a", "cpu=100m,memory=32Mi", "cpu=300m,memory=64Mi")))
	orphan := node.CreatePod(t, testbed.NewPod("orphan", idle("a", "cpu=400m", "")))
	keptPod, orphanPod := kept.WaitReady(t), orphan.WaitReady(t)
	node.KillAgent(t)
	orphan.DeleteWithGrace(t, 0)
	// All that a crash left of a pod.
	stray := node.NewCgroup(t, "kubepods/burstable/pod0b6f4c1e-0000-4000-8000-000000000000")
	foreign := node.NewCgroup(t, "kubepods/burstable/monitor")

	node.StartAgent(t)
	waitGone(t, node.PodCgroup(orphanPod))
	waitGone(t, stray)
	node.QOSCgroup(v1.PodQOSBurstable).Wait(t, shares(102))
	node.PodCgroup(keptPod).Check(t, all(shares(102), quota(30000, 100000), memory(64*mi)))
	if node.ContainerCgroup(keptPod, "a").Read(t, "pids.current") == "0" {
		t.Error("the container that the kubelet started has no processes")
	}
	if !foreign.Exists() {
		t.Errorf("%s is not a pod's, but was removed", foreign)
	}
}

func TestMissingCgroupStopsTheAgent(t *testing.T) {
	t.Parallel()
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{Stopped: true})
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.CgroupRoot = path.Join(c.CgroupRoot, "misspelt") })
	if output := node.FailToStartAgent(t); !regexp.MustCompile(`misspelt.*(does not exist|missing)`).MatchString(output) {
		t.Errorf("the agent does not say that its cgroup root is missing:\n%s", output)
	}
}
