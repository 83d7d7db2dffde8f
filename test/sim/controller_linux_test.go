package sim

import (
	"context"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/internal/background"
)

// control stands in for the attach/detach controller and the resizer, until ctx ends.
func (d *driver) control(ctx context.Context) {
	for background.Sleep(ctx, time.Duration(d.w.intN(6_000))*time.Millisecond) == nil {
		wanted := d.w.wantedVolumes()
		for _, claim := range claims {
			if d.attaches {
				d.reconcile(claim, len(wanted[handleOf(claim)]) > 0)
			}
			if d.w.claim(claim).Status.AllocatedResourceStatuses[v1.ResourceStorage] == v1.PersistentVolumeClaimNodeResizeInfeasible {
				d.w.askForExpansion(claim)
			}
		}
		d.checkHeldDisks()
	}
}

// reconcile attaches a disk that a pod wants, and detaches one that is neither wanted nor in
// use. It makes the API agree with the disk, which a restore may have spoiled.
func (d *driver) reconcile(claim string, wanted bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	api := d.w.api
	api.mu.Lock()
	defer api.mu.Unlock()
	node, ok := api.objects[nodeKey].(*v1.Node)
	if !ok {
		return
	}
	handle := handleOf(claim)
	k := d.disk(handle)
	switch {
	case k.device == "" && wanted:
		k.device = time.Since(d.w.born).String()
		d.w.note("%s is attached", handle)
	case k.device != "" && !wanted && !isInUse(node, handle):
		k.device = ""
		d.w.note("%s is detached", handle)
	}

	at := key{"volumeattachments", "csi-" + hash(handle+driverName+nodeName)}
	metadata := map[string]string{"device": k.device}
	switch old, exists := api.objects[at].(*storagev1.VolumeAttachment); {
	case k.device == "" && exists:
		api.put(at, nil)
	case k.device == "":
	case !exists || !maps.Equal(old.Status.AttachmentMetadata, metadata):
		api.put(at, &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: at.name},
			Spec:       storagev1.VolumeAttachmentSpec{Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &claim}},
			Status:     storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: metadata},
		})
	}

	if attached := k.device != ""; attached != isAttached(node, handle) {
		node = node.DeepCopy()
		entry := v1.AttachedVolume{Name: uniqueName(handle)}
		node.Status.VolumesAttached = slices.DeleteFunc(node.Status.VolumesAttached, func(a v1.AttachedVolume) bool { return a == entry })
		if attached {
			node.Status.VolumesAttached = append(node.Status.VolumesAttached, entry)
		}
		api.put(nodeKey, node)
	}
}
