//go:build e2e

package csidriver

import (
	"context"
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

// The volume is raw, so that growing it needs no CAP_SYS_RESOURCE.
func TestClaimIsProvisionedGrownAndDeleted(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{Controllers: true})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	driver := testbed.StartLoopDriver(t, node, "")
	driver.StartProvisioner(t)
	driver.StartResizer(t)
	cluster.StartAttacher(t, testbed.LoopDriverName)
	node.WaitCSIDriver(t, testbed.LoopDriverName)

	class := testbed.Create(t, cluster.Client.StorageV1().StorageClasses(), testbed.LoopStorageClass("loop"))
	testbed.Create(t, cluster.Client.CoreV1().PersistentVolumeClaims(cluster.Namespace(t)), &v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: "disk"},
		Spec: v1.PersistentVolumeClaimSpec{
			StorageClassName: &class.Name,
			AccessModes:      []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
			VolumeMode:       new(v1.PersistentVolumeBlock),
			Resources:        v1.VolumeResourceRequirements{Requests: testbed.Resources("storage=16Mi", "").Requests},
		},
	})
	spec := testbed.NewPod("user", testbed.Idle("main"))
	spec.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "disk", DevicePath: "/dev/disk"}}
	spec.Spec.Volumes = []v1.Volume{{Name: "disk", VolumeSource: v1.VolumeSource{
		PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "disk"},
	}}}
	pod := cluster.CreatePod(t, spec)
	pod.WaitReady(t)
	const size = "blockdev --getsize64 /dev/disk"
	pod.Expect(t, "main", testbed.Outputs{size: fmt.Sprint(16 << 20)})

	cluster.Kubectl(t, "patch", "pvc", "disk", "-p", `{"spec": {"resources": {"requests": {"storage": "32Mi"}}}}`)
	testbed.Eventually(t, "the claim to grow", func(context.Context) error {
		// The kubelet looks at a claim only when it syncs the pod.
		pod.Update(t, func(p *v1.Pod) { metav1.SetMetaDataAnnotation(&p.ObjectMeta, "poke", p.ResourceVersion) })
		if got := cluster.Kubectl(t, "get", "pvc", "disk", "-o=jsonpath={.status.capacity.storage}"); got != "32Mi" {
			return fmt.Errorf("it has %s", got)
		}
		return nil
	})
	pod.Expect(t, "main", testbed.Outputs{size: fmt.Sprint(32 << 20)})

	pod.Delete(t)
	cluster.Kubectl(t, "delete", "pvc", "disk", "--wait=false")
	testbed.Eventually(t, "the volume to go", func(context.Context) error {
		if left := cluster.Kubectl(t, "get", "pv,volumeattachments", "-o=name"); left != "" {
			return fmt.Errorf("there are %s", left)
		}
		return nil
	})
	expectNothingLeft(t, driver)
}
