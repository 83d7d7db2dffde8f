package testbed

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

const (
	provisionerAnnotation   = "volume.kubernetes.io/storage-provisioner"
	selectedNodeAnnotation  = "volume.kubernetes.io/selected-node"
	provisionedByAnnotation = "pv.kubernetes.io/provisioned-by"
)

// StartAttacher stands in for a driver's external-attacher until the test ends. It marks each of the
// driver's VolumeAttachments attached at once, and calls no driver. It adds no finalizer, so a
// deleted one goes at once too. The controller manager makes and deletes them; see [ClusterOptions].
func (c *Cluster) StartAttacher(t TB, driver string) {
	t.Helper()
	client := c.Client.StorageV1()
	control(t, c, client.RESTClient(), "volumeattachments", func(ctx context.Context, attachment *storagev1.VolumeAttachment) error {
		if attachment.Spec.Attacher != driver || attachment.Status.Attached || attachment.DeletionTimestamp != nil {
			return nil
		}
		attachment.Status.Attached = true
		_, err := client.VolumeAttachments().UpdateStatus(ctx, attachment, metav1.UpdateOptions{})
		return err
	})
}

// LoopStorageClass returns a class for [LoopDriver.StartProvisioner], which the test may edit and create.
// Its volumes are made once a pod has been scheduled, and can be expanded.
func LoopStorageClass(name string) *storagev1.StorageClass {
	return &storagev1.StorageClass{
		ObjectMeta:           metav1.ObjectMeta{Name: name},
		Provisioner:          LoopDriverName,
		VolumeBindingMode:    new(storagev1.VolumeBindingWaitForFirstConsumer),
		AllowVolumeExpansion: new(true),
	}
}

// StartProvisioner stands in for external-provisioner until the test ends. It makes ReadWriteOnce and
// ReadWriteOncePod volumes that are tied to the driver's node, and deletes them once they are released.
// It needs the controller manager. If several nodes have one, classes must wait for a first consumer.
func (d *LoopDriver) StartProvisioner(t TB) {
	t.Helper()
	c := d.node.cluster(t)
	s := sidecar{driver: d, client: c.Client}
	control(t, c, c.Client.CoreV1().RESTClient(), "persistentvolumeclaims", s.provision)
	control(t, c, c.Client.CoreV1().RESTClient(), "persistentvolumes", s.reclaim)
}

// StartResizer stands in for external-resizer until the test ends. When a bound claim asks for more, it
// grows the volume's file and the PersistentVolume, and leaves the rest to the node.
func (d *LoopDriver) StartResizer(t TB) {
	t.Helper()
	c := d.node.cluster(t)
	control(t, c, c.Client.CoreV1().RESTClient(), "persistentvolumeclaims", sidecar{driver: d, client: c.Client}.resize)
}

// sidecar turns objects in the API into calls to a driver's Controller service.
type sidecar struct {
	driver *LoopDriver
	client kubernetes.Interface
}

func (s sidecar) provision(ctx context.Context, claim *v1.PersistentVolumeClaim) error {
	if claim.Spec.VolumeName != "" || claim.Annotations[provisionerAnnotation] != LoopDriverName {
		return nil
	}
	node := s.driver.node.Name
	if selected := claim.Annotations[selectedNodeAnnotation]; selected != "" && selected != node {
		return nil
	}
	if claim.Spec.StorageClassName == nil || claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil {
		return errors.New("a claim must have a class, and no data source")
	}
	if slices.Contains(claim.Spec.AccessModes, v1.ReadWriteMany) || slices.Contains(claim.Spec.AccessModes, v1.ReadOnlyMany) {
		return fmt.Errorf("access modes %v are not supported", claim.Spec.AccessModes)
	}
	class, err := s.client.StorageV1().StorageClasses().Get(ctx, *claim.Spec.StorageClassName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	volume, err := s.driver.createVolume(ctx, "pvc-"+string(claim.UID), *claim.Spec.Resources.Requests.Storage(), *claim.Spec.VolumeMode)
	if err != nil {
		return err
	}
	volume.Annotations = map[string]string{provisionedByAnnotation: LoopDriverName}
	volume.Labels = map[string]string{LoopTopologyKey: node}
	volume.Spec.ClaimRef = &v1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	volume.Spec.AccessModes = claim.Spec.AccessModes
	volume.Spec.StorageClassName = class.Name
	volume.Spec.MountOptions = class.MountOptions
	volume.Spec.PersistentVolumeReclaimPolicy = *class.ReclaimPolicy
	volume.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
		MatchExpressions: []v1.NodeSelectorRequirement{{Key: LoopTopologyKey, Operator: v1.NodeSelectorOpIn, Values: []string{node}}},
	}}}}
	if _, err := s.client.CoreV1().PersistentVolumes().Create(ctx, volume, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

func (s sidecar) reclaim(ctx context.Context, volume *v1.PersistentVolume) error {
	if volume.Labels[LoopTopologyKey] != s.driver.node.Name {
		return nil
	}
	if volume.Status.Phase != v1.VolumeReleased || volume.Spec.PersistentVolumeReclaimPolicy != v1.PersistentVolumeReclaimDelete {
		return nil
	}
	request := &csi.DeleteVolumeRequest{VolumeId: volume.Spec.CSI.VolumeHandle}
	if _, err := csi.NewControllerClient(s.driver.Conn).DeleteVolume(ctx, request); err != nil {
		return err
	}
	if err := s.client.CoreV1().PersistentVolumes().Delete(ctx, volume.Name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

func (s sidecar) resize(ctx context.Context, claim *v1.PersistentVolumeClaim) error {
	if claim.Status.Phase != v1.ClaimBound {
		return nil
	}
	wanted := claim.Spec.Resources.Requests.Storage().Value()
	if wanted <= max(claim.Status.Capacity.Storage().Value(), claim.Status.AllocatedResources.Storage().Value()) {
		return nil
	}
	volumes := s.client.CoreV1().PersistentVolumes()
	volume, err := volumes.Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if volume.Spec.CSI == nil || volume.Spec.CSI.Driver != LoopDriverName {
		return nil
	}
	expanded, err := csi.NewControllerClient(s.driver.Conn).ControllerExpandVolume(ctx, &csi.ControllerExpandVolumeRequest{
		VolumeId:      volume.Spec.CSI.VolumeHandle,
		CapacityRange: &csi.CapacityRange{RequiredBytes: wanted},
	})
	if err != nil {
		return err
	}
	volume.Spec.Capacity = storage(expanded.CapacityBytes)
	if _, err := volumes.Update(ctx, volume, metav1.UpdateOptions{}); err != nil {
		return err
	}
	claim.Status.AllocatedResources = storage(wanted)
	claim.Status.AllocatedResourceStatuses = map[v1.ResourceName]v1.ClaimResourceStatus{v1.ResourceStorage: v1.PersistentVolumeClaimNodeResizePending}
	claim.Status.Conditions = []v1.PersistentVolumeClaimCondition{{
		Type:               v1.PersistentVolumeClaimFileSystemResizePending,
		Status:             v1.ConditionTrue,
		LastTransitionTime: metav1.Now(),
	}}
	_, err = s.client.CoreV1().PersistentVolumeClaims(claim.Namespace).UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	return err
}
