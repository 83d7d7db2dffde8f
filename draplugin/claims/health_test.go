package claims

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// expectHealth amends a new status, and makes it the pod's.
func (r *rig) expectHealth(pod *v1.Pod, want ...string) {
	r.t.Helper()
	status := v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{{Name: "main"}}}
	r.AmendStatus(nodekit.StatusArgs{Pod: pod, Status: &status})
	var got []string
	for _, s := range status.ContainerStatuses[0].AllocatedResourcesStatus {
		for _, resource := range s.Resources {
			got = append(got, fmt.Sprint(s.Name, " ", resource.ResourceID, " ", resource.Health))
		}
	}
	equal(r.t, "health", got, want)
	pod.Status = status
}

func TestHealthNamesAndIDs(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a", "gpu:g1:a", "gpu:g2:b")
	pod := r.newPod("pod", "x")
	pod.Spec.Containers[0].Resources.Claims = []v1.ResourceClaim{{Name: "c0", Request: "b"}, {Name: "c0", Request: "a"}}
	r.tamper = func(reply map[string]*drav1.NodePrepareResourceResponse) {
		reply["x"].Devices[1].CdiDeviceIds, reply["x"].Devices[2].CdiDeviceIds = []string{"cdi=g0", "cdi=extra"}, nil
	}
	r.expectHealth(pod)
	check.Must(t, r.preparePod(pod))
	r.health["g0"], r.health["g1"] = v1.ResourceHealthStatusHealthy, v1.ResourceHealthStatusUnhealthy
	r.observer("gpu")
	r.expectWoken("pod")
	want := []string{"claim:c0/a cdi=g0 Unhealthy", "claim:c0/b gpu/pool/g2 Unknown"}
	r.expectHealth(pod, want...)

	check.Must(t, r.ReleasePod(t.Context(), nodekit.EndArgs{UID: pod.UID}))
	clear(r.health)
	r.expectHealth(pod, want...)
}

func TestHealthOutlastsARestartForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		pod := r.newPod("pod", "x")
		check.Must(t, r.preparePod(pod))
		r.health["g0"] = v1.ResourceHealthStatusHealthy
		r.expectHealth(pod, "claim:c0 cdi=g0 Healthy")

		clear(r.health)
		r.restart(pod)
		time.Sleep(29 * time.Second)
		r.expectHealth(pod, "claim:c0 cdi=g0 Healthy")
		time.Sleep(time.Second)
		synctest.Wait()
		r.expectWoken("pod")
		r.expectHealth(pod, "claim:c0 cdi=g0 Unknown")
	})
}
