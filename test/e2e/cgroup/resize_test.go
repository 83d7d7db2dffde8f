//go:build e2e

package cgroup

import (
	"regexp"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPodLevelResize(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "kubelet 1.34 can't resize spec.resources")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	spec := testbed.NewPod("shared", idle("own", "cpu=10m,memory=8Mi", "cpu=100m,memory=32Mi"), testbed.Idle("follows"), testbed.Idle("restarts"))
	spec.Spec.Containers[2].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	spec.Spec.Resources = new(testbed.Resources("cpu=100m,memory=16Mi", "cpu=200m,memory=64Mi"))
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	resize := func(requests, limits string) {
		pod.UpdateInEtcd(t, func(pod *v1.Pod) { pod.Spec.Resources = new(testbed.Resources(requests, limits)) })
	}
	want := func(restarts int32, cpuShares int, limits map[string]string) {
		t.Helper()
		resized := pod.Wait(t, "resized", func(pod *v1.Pod) bool {
			isBusy := testbed.Condition(pod, v1.PodResizeInProgress).Status == v1.ConditionTrue
			return pod.Status.ObservedGeneration == pod.Generation && !isBusy && testbed.IsReady(pod)
		})
		node.PodCgroup(resized).Check(t, all(shares(cpuShares), limits))
		node.ContainerCgroup(resized, "own").Check(t, all(quota(10000, 100000), memory(32*mi)))
		for name, count := range map[string]int32{"follows": 0, "restarts": restarts} {
			node.ContainerCgroup(resized, name).Check(t, limits)
			check.Equal(t, "the restarts of "+name, testbed.ContainerStatus(resized, name).RestartCount, count)
		}
	}
	resize("cpu=250m,memory=16Mi", "cpu=400m,memory=128Mi")
	want(1, 256, all(quota(40000, 100000), memory(128*mi)))

	node.KillAgent(t)
	resize("cpu=125m,memory=16Mi", "cpu=150m,memory=128Mi")
	node.StartAgent(t)
	want(1, 128, all(quota(15000, 100000), memory(128*mi)))

	pod.Exec(t, "follows", "head -c 48000000 /dev/zero >/dev/shm/held")
	resize("cpu=125m,memory=16Mi", "cpu=150m,memory=40Mi")
	refusal := regexp.MustCompile(`memory limit \(\d+\) below current usage`)
	pod.Wait(t, "to say why it can't shrink", func(pod *v1.Pod) bool {
		return refusal.MatchString(testbed.Condition(pod, v1.PodResizeInProgress).Message)
	})
	pod.Exec(t, "follows", "rm /dev/shm/held")
	want(2, 128, all(quota(15000, 100000), memory(40*mi)))
}

func TestQOSReserved(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.FeatureGates["QOSReserved"], c.QOSReserved = true, map[string]string{"memory": "50%"}
		c.KubeReserved = map[string]string{"memory": "128Mi"}
	}})
	capacity := node.Object(t).Status.Capacity
	allocatable := capacity.Memory().Value() - 128*mi
	node.CreatePod(t, testbed.NewPod("guaranteed", idle("main", "", "cpu=100m,memory=256Mi"))).WaitReady(t)
	node.CreatePod(t, testbed.NewPod("burstable", idle("main", "memory=64Mi", ""))).WaitReady(t)
	node.QOSCgroup(v1.PodQOSBurstable).Wait(t, memory(allocatable-128*mi))
	node.QOSCgroup(v1.PodQOSBestEffort).Wait(t, memory(allocatable-160*mi))
}
