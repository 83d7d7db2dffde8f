package allocation_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// sharedPod has a container with a memory limit of its own, and one that has the pod's.
func sharedPod(policy v1.ResourceResizeRestartPolicy) *v1.Pod {
	pod := newPod("p", "cpu=1 memory=100Mi", "cpu=1")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Resources = new(asking("cpu=2 memory=300Mi"))
	for i := range pod.Spec.Containers {
		pod.Spec.Containers[i].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: policy}}
	}
	return pod
}

func (r *rig) resizePod(uid types.UID, resources string) {
	pod := published(r.pods.Get(uid))
	pod.Generation++
	pod.Spec.Resources = new(asking(resources))
	r.pods.Put(nodekit.SourceAPI, pod)
	advance(0)
}

// wantPodLevel checks the CPU and memory that are allocated, and the memory limits of the pod and its containers.
func (r *rig) wantPodLevel(want ...string) {
	r.Helper()
	status := r.pods.Get("p").Status
	got := []string{status.AllocatedResources.Cpu().String(), status.AllocatedResources.Memory().String(), status.Resources.Limits.Memory().String()}
	for _, shown := range slices.Concat(status.ContainerStatuses, status.EphemeralContainerStatuses) {
		for _, c := range r.cri.Containers() {
			if id, _ := nodekit.ParseContainerID(shown.ContainerID); id.ID == c.Status.Id {
				got = append(got, fmt.Sprint(c.Status.Resources.Linux.MemoryLimitInBytes>>20, "Mi"))
			}
		}
	}
	check.Equal(r.T, "the pod's resources", got, want)
}

func TestContainerWithoutALimitFollowsThePod(t *testing.T) {
	for policy, want := range map[v1.ResourceResizeRestartPolicy]string{
		v1.NotRequired:      "Running 1/1/100Mi#0 1/1/0#0",
		v1.RestartContainer: "Running 1/1/100Mi#0 1/1/0#1",
	} {
		withRig(t, func(r *rig) {
			r.create(sharedPod(policy))
			r.wantPodLevel("2", "300Mi", "300Mi", "100Mi", "300Mi")
			r.resizePod("p", "cpu=3 memory=500Mi")
			advance(time.Minute)
			r.want("p", want)
			r.wantPodLevel("3", "500Mi", "500Mi", "100Mi", "500Mi")

			r.takeWrites()
			r.start()
			check.Equal(r.T, "the writes of a restart", r.takeWrites(), "")
			r.create(newPod("too much", "cpu=1500m"))
			r.want("too much", "Failed OutOfcpu")
			kubelets, err := os.ReadFile(filepath.Join(r.opts.RootDir, "actuated_pods_state"))
			r.must(err)
			check.Contains(r.T, "the kubelet's file", string(kubelets), `\"PodLevelResources\":{\"limits\":{\"memory\":\"500Mi\"}`)
		})
	}
}

func TestPodLevelResizeWaitsForRoomAndForUsage(t *testing.T) {
	for name, keepsRecord := range map[string]bool{"with the record": true, "by the status": false} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				restart := func() {
					r.stop()
					if !keepsRecord {
						r.must(os.Remove(r.stateFile()))
					}
					r.start()
				}
				r.create(sharedPod(v1.NotRequired), newPod("other", "cpu=2"))
				r.resizePod("p", "cpu=3 memory=200Mi")
				restart()
				r.want("p", "Running Pending Deferred 1/1/100Mi#0 1/1/0#0")
				r.wantPodLevel("2", "300Mi", "300Mi", "100Mi", "300Mi")

				r.usage.Store(250 << 20)
				r.pods.Remove("other")
				advance(time.Minute)
				restart()
				advance(time.Minute)
				r.want("p", "Running InProgress Error 1/1/100Mi#0 1/1/0#0")
				r.wantPodLevel("3", "200Mi", "300Mi", "100Mi", "300Mi")
				conditions := r.pods.Get("p").Status.Conditions
				check.Contains(r.T, "the message", conditions[len(conditions)-1].Message, ") below current usage")

				r.usage.Store(0)
				advance(time.Minute)
				r.want("p", "Running 1/1/100Mi#0 1/1/0#0")
				r.wantPodLevel("3", "200Mi", "200Mi", "100Mi", "200Mi")

				r.resizePod("p", "cpu=5 memory=200Mi")
				r.want("p", "Running Pending Infeasible 1/1/100Mi#0 1/1/0#0")
			})
		})
	}
}

func TestEphemeralContainerFollowsThePod(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := sharedPod(v1.NotRequired)
		pod.Spec.Overhead = asking("memory=10Mi").Requests
		pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug", Image: "app"}}}
		r.create(pod)
		r.resizePod("p", "cpu=2 memory=200Mi")
		advance(time.Minute)
		r.wantPodLevel("2", "200Mi", "200Mi", "100Mi", "200Mi", "200Mi")
	})
}

func TestSumsThatAKubeletWroteStayCurrent(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("p", "cpu=1 memory=100Mi", "cpu=1 memory=100Mi")
		pod.Status.Resources = new(asking("cpu=2 memory=200Mi"))
		r.create(pod)
		r.resize("p", "cpu=500m memory=50Mi", "cpu=1 memory=100Mi")
		advance(time.Minute)
		r.wantPodLevel("1500m", "150Mi", "150Mi", "50Mi", "100Mi")
	})
}
