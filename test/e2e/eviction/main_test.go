//go:build e2e

// Package eviction tests evictions on real shortages. Each is confined to a small
// filesystem or cgroup of the test's own.
package eviction

import (
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// newNode returns a node whose agent is yet to be started.
func newNode(t *testing.T, edit func(*kubeletconfig.KubeletConfiguration)) *testbed.Node {
	return testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionPressureTransitionPeriod.Duration = time.Second
		c.VolumeStatsAggPeriod.Duration = time.Second
		edit(c)
	}})
}

func start(t *testing.T, node *testbed.Node) {
	node.StartAgent(t)
	node.WaitReady(t)
}

func amount(name v1.ResourceName, quantity string) v1.ResourceList {
	return v1.ResourceList{name: resource.MustParse(quantity)}
}

// scratchPod runs a script with an emptyDir at /scratch, and then idles. It exits
// with 1, since the kubelet may show an evicted pod that exits with 0 as Succeeded.
func scratchPod(name, script string, scratch v1.EmptyDirVolumeSource) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Shell("main", script+"; trap 'exit 1' TERM; sleep 3600 & wait"))
	pod.Spec.Volumes = []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &scratch}}}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
	return pod
}

func fill(path, mebibytes string) string {
	return "dd if=/dev/zero bs=1M of=" + path + " count=" + mebibytes
}

func waitEvicted(t *testing.T, pod *testbed.Pod, message string, disruption bool) {
	t.Helper()
	failed := pod.WaitPhase(t, v1.PodFailed)
	if failed.Status.Reason != "Evicted" || !strings.Contains(failed.Status.Message, message) {
		t.Errorf("%s failed with %s: %q, want Evicted: %q", pod, failed.Status.Reason, failed.Status.Message, message)
	}
	if got := testbed.Condition(failed, v1.DisruptionTarget); (got.Reason == v1.PodReasonTerminationByKubelet) != disruption {
		t.Errorf("%s has DisruptionTarget %+v, want it: %t", pod, got, disruption)
	}
	pod.WaitEvent(t, "Evicted")
}

func wantUnharmed(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	if got := pod.Get(t); !testbed.IsReady(got) || slices.ContainsFunc(pod.Events(t), func(e v1.Event) bool { return e.Reason == "Evicted" }) {
		t.Errorf("%s was harmed: %s", pod, testbed.Summary(got))
	}
}

func waitCondition(t *testing.T, node *testbed.Node, kind v1.NodeConditionType, status v1.ConditionStatus) {
	t.Helper()
	node.Wait(t, "with "+string(kind)+" "+string(status), func(n *v1.Node) bool {
		return slices.ContainsFunc(n.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == kind && c.Status == status })
	})
}
