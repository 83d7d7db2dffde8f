//go:build e2e

package vm

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

const newerMemoryQoS = "kubelet 1.34 has no memoryReservationPolicy"

// reader fills the page cache by reading a sparse file, and then idles. Its request and limit
// are in MiB, and zero for none.
func reader(name, fileSize string, request, limit int64) *v1.Pod {
	c := testbed.Shell("main", "truncate -s "+fileSize+" /data/f && dd if=/data/f of=/dev/null bs=1M; "+testbed.IdleScript)
	c.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
	c.Resources = memoryOf(request, limit)
	pod := testbed.NewPod(name, c)
	pod.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
	return pod
}

// memoryOf suits a Guaranteed pod if request and limit are equal.
func memoryOf(request, limit int64) v1.ResourceRequirements {
	list := func(mebibytes int64) v1.ResourceList {
		if mebibytes == 0 {
			return nil
		}
		return v1.ResourceList{v1.ResourceMemory: *resource.NewQuantity(mebibytes<<20, resource.BinarySI), v1.ResourceCPU: resource.MustParse("900m")}
	}
	return v1.ResourceRequirements{Requests: list(request), Limits: list(limit)}
}

// memoryQoS is the content of the three files, given in MiB. A zero high is "max".
func memoryQoS(minimum, low, high int64) map[string]string {
	files := map[string]string{"memory.min": fmt.Sprint(minimum << 20), "memory.low": fmt.Sprint(low << 20), "memory.high": "max"}
	if high > 0 {
		files["memory.high"] = fmt.Sprint(high << 20)
	}
	return files
}

// counter reads one line of a file such as memory.stat.
func counter(t *testing.T, cgroup testbed.Cgroup, file, key string) int64 {
	t.Helper()
	for line := range strings.Lines(cgroup.Read(t, file)) {
		if text, ok := strings.CutPrefix(strings.TrimSpace(line), key+" "); ok {
			if n, err := strconv.ParseInt(text, 10, 64); err == nil {
				return n
			}
		}
	}
	t.Fatalf("%s has no number for %s", cgroup.File(file), key)
	return 0
}

func waitCounter(t *testing.T, cgroup testbed.Cgroup, file, key, what string, holds func(int64) bool) {
	t.Helper()
	testbed.Eventually(t, what, func(context.Context) error {
		if n := counter(t, cgroup, file, key); !holds(n) {
			return fmt.Errorf("%s has %s %d", cgroup.File(file), key, n)
		}
		return nil
	})
}

func TestMemoryQoSAtEveryLevel(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, newerMemoryQoS)
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Systemd: true, Stopped: true})
	reserved := node.NewCgroup(t, "reserved")
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.MemoryReservationPolicy, c.MemoryThrottlingFactor = kubeletconfig.TieredReservationMemoryReservationPolicy, new(0.5)
		c.KubeReserved, c.KubeReservedCgroup = map[string]string{"memory": "100Mi"}, string(reserved)
		c.EnforceNodeAllocatable = []string{"pods", "kube-reserved"}
	})
	node.StartAgent(t)
	pods := []*testbed.Pod{
		node.CreatePod(t, reader("guaranteed", "1M", 64, 64)),
		node.CreatePod(t, reader("burstable", "200M", 32, 96)),
		node.CreatePod(t, reader("besteffort", "1M", 0, 0)),
	}
	guaranteed, burstable, bestEffort := pods[0].WaitReady(t), pods[1].WaitReady(t), pods[2].WaitReady(t)
	all, throttled := node.QOSCgroup(v1.PodQOSGuaranteed), node.ContainerCgroup(burstable, "main")
	unlimited := memoryQoS(0, 0, 0)
	unlimited["memory.high"] = fmt.Sprint(node.WaitReady(t).Status.Allocatable.Memory().Value() / 2 &^ 4095)
	levels := map[testbed.Cgroup]map[string]string{
		reserved:                                 memoryQoS(100, 0, 0),
		all:                                      memoryQoS(96, 32, 0),
		node.PodCgroup(guaranteed):               memoryQoS(64, 0, 0),
		node.ContainerCgroup(guaranteed, "main"): memoryQoS(64, 0, 0),
		node.QOSCgroup(v1.PodQOSBurstable):       memoryQoS(0, 32, 0),
		node.PodCgroup(burstable):                memoryQoS(0, 32, 0),
		throttled:                                memoryQoS(0, 32, 64),
		node.QOSCgroup(v1.PodQOSBestEffort):      memoryQoS(0, 0, 0),
		node.PodCgroup(bestEffort):               memoryQoS(0, 0, 0),
		node.ContainerCgroup(bestEffort, "main"): unlimited,
	}
	expect := func(want func(testbed.Cgroup) map[string]string) {
		t.Helper()
		for cgroup := range levels {
			cgroup.Wait(t, want(cgroup))
		}
		testbed.ReloadSystemd(t)
		for cgroup := range levels {
			cgroup.Check(t, want(cgroup))
		}
	}
	switchedOn := func(cgroup testbed.Cgroup) map[string]string { return levels[cgroup] }
	restartWithGate := func(on bool) {
		node.StopAgent(t)
		node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.FeatureGates = map[string]bool{"MemoryQoS": on} })
		node.StartAgent(t)
	}
	expect(switchedOn)

	waitCounter(t, throttled, "memory.events", "high", "memory.high to be crossed", func(n int64) bool { return n > 0 })
	if n := counter(t, throttled, "memory.events", "max"); n > 0 {
		t.Errorf("the throttled container reached its limit %d times", n)
	}

	t.Log("resized")
	pods[1].Update(t, func(pod *v1.Pod) { pod.Spec.Containers[0].Resources = memoryOf(48, 128) }, "resize")
	levels[all], levels[throttled] = memoryQoS(112, 48, 0), memoryQoS(0, 48, 88)
	levels[node.QOSCgroup(v1.PodQOSBurstable)], levels[node.PodCgroup(burstable)] = memoryQoS(0, 48, 0), memoryQoS(0, 48, 0)
	expect(switchedOn)

	t.Log("switched off under running pods, and on again")
	restartWithGate(false)
	expect(func(testbed.Cgroup) map[string]string { return memoryQoS(0, 0, 0) })
	restartWithGate(true)
	expect(switchedOn)

	pods[0].Delete(t)
	all.Wait(t, memoryQoS(48, 48, 0))
}

// It is not parallel, because a busy CPU in the guest slows all other work there.
func TestProtectedPodsKeepTheirPageCache(t *testing.T) {
	testbed.DiffersFromKubelet(t, newerMemoryQoS)
	var machine syscall.Sysinfo_t
	if err := syscall.Sysinfo(&machine); err != nil {
		t.Fatal(err)
	}
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.MemoryReservationPolicy = kubeletconfig.TieredReservationMemoryReservationPolicy
		// The pods have 200 MiB between them, so the pressure stays in this node.
		c.KubeReserved = map[string]string{"memory": fmt.Sprint(machine.Totalram - 200<<20)}
		c.EvictionHard = map[string]string{"memory.available": "0%"}
	}})
	const cache = 44 << 20
	var cgroups []testbed.Cgroup
	for _, pod := range []*testbed.Pod{
		node.CreatePod(t, reader("guaranteed", "44M", 64, 64)),
		node.CreatePod(t, reader("burstable", "44M", 64, 0)),
		node.CreatePod(t, reader("besteffort", "44M", 0, 0)),
	} {
		cgroup := node.ContainerCgroup(pod.WaitReady(t), "main")
		waitCounter(t, cgroup, "memory.stat", "file", "the file to be cached", func(n int64) bool { return n >= cache })
		cgroups = append(cgroups, cgroup)
	}
	protected, unprotected := cgroups[:2], cgroups[2]
	// Under light pressure the kernel scans a 4,096th of each list, so the last 16 MiB may stay.
	lost := func(n int64) bool { return n < cache/2 }

	node.CreatePod(t, reader("hog", "1000G", 0, 0))
	waitCounter(t, unprotected, "memory.stat", "file", "the BestEffort pod to lose its cache", lost)
	for _, cgroup := range protected {
		if n := counter(t, cgroup, "memory.stat", "file"); n < cache {
			t.Errorf("%s has %d bytes of cache left, of %d", cgroup, n, cache)
		}
	}

	// It was the policy that kept them.
	node.StopAgent(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.MemoryReservationPolicy = kubeletconfig.NoneMemoryReservationPolicy
	})
	node.StartAgent(t)
	for _, cgroup := range protected {
		waitCounter(t, cgroup, "memory.stat", "file", "a pod without protection to lose its cache", lost)
	}
}
