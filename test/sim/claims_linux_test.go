package sim

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	nodeID      = "machine-1"
	attachLimit = 8

	// confidential begins every secret and token.
	confidential = "confidential:"
	password     = confidential + `"open<sesame"`

	exclusiveClaim = "exclusive"
	sharedClaim    = "shared"
	inlineVolume   = "scratch"
)

// claims are named as their PersistentVolumes are, and as pods' volumes.
var claims = []string{"plain", sharedClaim, exclusiveClaim}

func hash(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func handleOf(claim string) string   { return "disk-" + claim }
func inlineHandle(pod string) string { return "csi-" + hash(pod+inlineVolume) }
func isInline(handle string) bool    { return strings.HasPrefix(handle, "csi-") }

func uniqueName(handle string) v1.UniqueVolumeName {
	return v1.UniqueVolumeName("kubernetes.io/csi/" + driverName + "^" + handle)
}

func isInUse(node *v1.Node, handle string) bool {
	return slices.Contains(node.Status.VolumesInUse, uniqueName(handle))
}

func isAttached(node *v1.Node, handle string) bool {
	return slices.Contains(node.Status.VolumesAttached, v1.AttachedVolume{Name: uniqueName(handle)})
}

func capacity(bytes int64) v1.ResourceList {
	return v1.ResourceList{v1.ResourceStorage: *resource.NewQuantity(bytes, resource.DecimalSI)}
}

// install creates the driver's API objects.
func (d *driver) install() {
	create := func(resource, name string, o object) {
		o.SetName(name)
		o.SetUID(types.UID(name))
		d.w.api.edit(key{resource, name}, func(object) object { return o })
	}
	namespaced := metav1.ObjectMeta{Namespace: "default"}
	create("secrets", "key", &v1.Secret{ObjectMeta: namespaced, Data: map[string][]byte{"password": []byte(password)}})
	spec := storagev1.CSIDriverSpec{
		AttachRequired:       &d.attaches,
		RequiresRepublish:    &d.republishes,
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral},
	}
	if d.republishes {
		spec.TokenRequests = []storagev1.TokenRequest{{Audience: "vault"}}
	}
	create("csidrivers", driverName, &storagev1.CSIDriver{Spec: spec})

	secret := &v1.SecretReference{Namespace: "default", Name: "key"}
	for i, mode := range []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce, v1.ReadWriteMany, v1.ReadWriteOncePod} {
		name, modes := claims[i], []v1.PersistentVolumeAccessMode{mode}
		create("persistentvolumes", name, &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{
			AccessModes: modes,
			Capacity:    capacity(1),
			ClaimRef:    &v1.ObjectReference{Namespace: "default", Name: name, UID: types.UID(name)},
			PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{
				Driver: driverName, VolumeHandle: handleOf(name),
				NodeStageSecretRef: secret, NodePublishSecretRef: secret, NodeExpandSecretRef: secret,
			}},
		}})
		create("persistentvolumeclaims", name, &v1.PersistentVolumeClaim{
			ObjectMeta: namespaced,
			Spec:       v1.PersistentVolumeClaimSpec{AccessModes: modes, VolumeName: name},
			Status:     v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound, Capacity: capacity(1)},
		})
		d.disk(handleOf(name)).size = 1
	}
}

// addVolumes gives some pods a claim, and some an inline volume.
func (w *world) addVolumes(spec *v1.PodSpec) {
	add := func(name string, source v1.VolumeSource) {
		spec.Volumes = append(spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		for _, containers := range [][]v1.Container{spec.InitContainers, spec.Containers} {
			for i := range containers {
				containers[i].VolumeMounts = append(containers[i].VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/csi/" + name})
			}
		}
	}
	if w.intN(3) > 0 {
		claim := claims[w.intN(len(claims))]
		add(claim, v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim}})
	}
	if w.intN(5) == 0 {
		add(inlineVolume, v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: driverName, NodePublishSecretRef: &v1.LocalObjectReference{Name: "key"}}})
	}
}

// handleIn returns the handle of a pod's CSI volume.
func handleIn(pod, volume string) string {
	if volume == inlineVolume {
		return inlineHandle(pod)
	}
	return handleOf(volume)
}

// wantedVolumes returns the pods that have not ended, by the handles of their CSI volumes.
func (w *world) wantedVolumes() map[string][]string {
	pods := map[string][]string{}
	for _, pod := range w.apiPods() {
		for _, volume := range pod.Spec.Volumes {
			if volume.Projected == nil && !hasEnded(pod) {
				handle := handleIn(pod.Name, volume.Name)
				pods[handle] = append(pods[handle], pod.Name)
			}
		}
	}
	return pods
}

// growVolume does the controller's half of an expansion.
func (w *world) growVolume() {
	if !w.driver.expands {
		return
	}
	name := claims[w.intN(len(claims))]
	w.note("%s grows", name)
	w.api.edit(key{"persistentvolumes", name}, func(o object) object {
		spec := &o.(*v1.PersistentVolume).Spec
		spec.Capacity = capacity(spec.Capacity.Storage().Value() + 1)
		return o
	})
	w.askForExpansion(name)
}

func (w *world) askForExpansion(claim string) {
	w.api.edit(key{"persistentvolumeclaims", claim}, func(o object) object {
		pending := map[v1.ResourceName]v1.ClaimResourceStatus{v1.ResourceStorage: v1.PersistentVolumeClaimNodeResizePending}
		o.(*v1.PersistentVolumeClaim).Status.AllocatedResourceStatuses = pending
		return o
	})
}

func (w *world) claim(name string) *v1.PersistentVolumeClaim {
	return w.api.get(key{"persistentvolumeclaims", name}).(*v1.PersistentVolumeClaim)
}
