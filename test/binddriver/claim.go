package binddriver

import (
	"context"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/testbed"
)

// Claim makes a bound claim in the test's namespace, and returns its PersistentVolume. The
// claim's name is also the volume's handle. The edits come before either is created.
func Claim(t testbed.TB, cluster *testbed.Cluster, driver, name string, edits ...func(*v1.PersistentVolume)) *v1.PersistentVolume {
	t.Helper()
	api, namespace := cluster.Client.CoreV1(), cluster.Namespace(t)
	pv := &v1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: namespace + "-" + name},
		Spec: v1.PersistentVolumeSpec{
			PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name}},
			AccessModes:            []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
			Capacity:               v1.ResourceList{v1.ResourceStorage: resource.MustParse("16Mi")},
			ClaimRef:               &v1.ObjectReference{Namespace: namespace, Name: name},
		},
	}
	for _, edit := range edits {
		edit(pv)
	}
	pv = testbed.Create(t, api.PersistentVolumes(), pv)
	claim := testbed.Create(t, api.PersistentVolumeClaims(namespace), &v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1.PersistentVolumeClaimSpec{
			VolumeName:       pv.Name,
			StorageClassName: &pv.Spec.StorageClassName,
			AccessModes:      pv.Spec.AccessModes,
			VolumeMode:       pv.Spec.VolumeMode,
			Resources:        v1.VolumeResourceRequirements{Requests: pv.Spec.Capacity},
		},
	})

	// A controller manager would do this too.
	ctx := context.Background()
	_, pvErr := api.PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType,
		fmt.Appendf(nil, `{"spec": {"claimRef": {"uid": %q}}}`, claim.UID), metav1.PatchOptions{})
	_, claimErr := api.PersistentVolumeClaims(namespace).Patch(ctx, name, types.MergePatchType,
		fmt.Appendf(nil, `{"status": {"phase": "Bound", "capacity": {"storage": %q}}}`, pv.Spec.Capacity.Storage()), metav1.PatchOptions{}, "status")
	if err := errors.Join(pvErr, claimErr); err != nil {
		t.Fatalf("binddriver: binding claim %s: %v", name, err)
	}
	return pv
}

// Mount gives the pod's first container a claim, at /<claim>.
func Mount(pod *v1.Pod, claim string) *v1.Pod {
	source := v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: claim, VolumeSource: source})
	main := &pod.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: claim, MountPath: "/" + claim})
	return pod
}
