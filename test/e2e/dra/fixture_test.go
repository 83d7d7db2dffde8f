//go:build e2e

package dra

import (
	"context"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// listDevices prints those of the drivers' devices that can be read.
const listDevices = `echo devices: $(cd /dev; for d in gadget-* widget-*; do head -c1 $d >/dev/null 2>&1 && echo $d; done); `

// user returns a container that lists its devices and idles.
func user(name string, claims ...v1.ResourceClaim) v1.Container {
	c := testbed.Shell(name, listDevices+testbed.IdleScript)
	c.Resources.Claims = claims
	return c
}

// devicesIn returns what the container listed.
func devicesIn(t *testing.T, pod *testbed.Pod, container string) (devices []string) {
	t.Helper()
	testbed.Eventually(t, container+" to list its devices", func(context.Context) error {
		log := pod.Logs(t, container)
		line, ok := strings.CutPrefix(log, "devices:")
		if !ok || !strings.HasSuffix(line, "\n") {
			return fmt.Errorf("its log is %q", log)
		}
		devices = strings.Fields(line)
		return nil
	})
	return devices
}

func request(name, class string) resourcev1.DeviceRequest {
	return resourcev1.DeviceRequest{Name: name, Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: class}}
}

// claim is a ResourceClaim for which the test plays the scheduler.
type claim struct {
	*resourcev1.ResourceClaim
	node *testbed.Node
}

// newClaim makes a claim, with one request named "main", that has the device.
func newClaim(t *testing.T, d *driver, meta metav1.ObjectMeta, device string) *claim {
	t.Helper()
	claims := d.node.Cluster.Client.ResourceV1().ResourceClaims(d.node.Cluster.Namespace(t))
	object, err := claims.Create(t.Context(), &resourcev1.ResourceClaim{
		ObjectMeta: meta,
		Spec:       resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{request("main", "any")}}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	object.Status.Allocation = &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{
		Results: []resourcev1.DeviceRequestAllocationResult{{Request: "main", Driver: d.Name, Pool: d.Node, Device: device}},
	}}
	object, err = claims.UpdateStatus(t.Context(), object, metav1.UpdateOptions{})
	check.Must(t, err)
	return &claim{object, d.node}
}

// run starts a pod whose container "main" has the claim. Edits come last.
func (c *claim) run(t *testing.T, name string, edits ...func(*v1.Pod)) *testbed.Pod {
	t.Helper()
	spec := testbed.NewPod(name, user("main", v1.ResourceClaim{Name: "device"}))
	spec.Spec.SchedulerName = "the-test"
	spec.Spec.ResourceClaims = []v1.PodResourceClaim{{Name: "device", ResourceClaimName: &c.Name}}
	for _, edit := range edits {
		edit(spec)
	}
	pod := c.node.Cluster.CreatePod(t, spec)
	c.schedule(t, pod)
	return pod
}

// schedule reserves the claim for the pod, and binds the pod to the node.
func (c *claim) schedule(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	client := c.node.Cluster.Client
	patch := fmt.Sprintf(`{"status":{"reservedFor":[{"resource":"pods","name":%q,"uid":%q}]}}`, pod.Name, pod.UID)
	_, err := client.ResourceV1().ResourceClaims(c.Namespace).Patch(t.Context(), c.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, "status")
	check.Must(t, err)
	check.Must(t, client.CoreV1().Pods(pod.Namespace).Bind(t.Context(), &v1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: v1.ObjectReference{Kind: "Node", Name: c.node.Name},
	}, metav1.CreateOptions{}))
}

// runWithClaim starts a pod with a claim of its own, of the same name.
func runWithClaim(t *testing.T, d *driver, name, device string, edits ...func(*v1.Pod)) (*testbed.Pod, types.UID) {
	t.Helper()
	c := newClaim(t, d, metav1.ObjectMeta{Name: name}, device)
	return c.run(t, name, edits...), c.UID
}

// killContainer ends the pod's running container behind the agent's back.
func killContainer(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	_, id, _ := strings.Cut(testbed.ContainerStatus(pod.Get(t), "main").ContainerID, "://")
	node.Runtime.Ctr(t, "tasks", "kill", "--signal", "KILL", id)
}

func waitRestarted(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	pod.WaitContainer(t, "main", "running again", func(s v1.ContainerStatus) bool { return s.RestartCount > 0 && s.State.Running != nil })
}
