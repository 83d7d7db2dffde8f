package offline

import (
	"cmp"
	"encoding/json"
	"maps"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/podspec"
)

// resource is spelled as in the API's paths.
type resource string

const (
	configMaps        resource = "configmaps"
	secrets           resource = "secrets"
	serviceAccounts   resource = "serviceaccounts"
	volumeClaims      resource = "persistentvolumeclaims"
	persistentVolumes resource = "persistentvolumes"
	runtimeClasses    resource = "runtimeclasses"
	resourceClaims    resource = "resourceclaims"

	// These are read once for all pods. See [cluster].
	nodes      resource = "nodes"
	services   resource = "services"
	csiDrivers resource = "csidrivers"
)

// isWatched reports whether pods share one watch of an object, so that it is not read for each.
func (r resource) isWatched() bool { return r == configMaps || r == secrets }

// ref names an object or, without a name, all of a namespace or a resource.
type ref struct {
	Resource  resource `json:"resource"`
	Namespace string   `json:"namespace,omitempty"`
	Name      string   `json:"name,omitempty"`
}

func compareRefs(a, b ref) int {
	return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// needs are the objects that a pod's start may read.
type needs struct {
	// own are read for the pod, and shared are among those of the [cluster].
	own, shared sets.Set[ref]
}

// needsOf finds a pod's needs. Some show only in the objects that have been read so far.
func needsOf(pod *v1.Pod, read map[ref]json.RawMessage) needs {
	n := needs{own: sets.New[ref](), shared: sets.New(ref{services, metav1.NamespaceDefault, "kubernetes"})}
	if ptr.Deref(pod.Spec.EnableServiceLinks, v1.DefaultEnableServiceLinks) {
		n.shared.Insert(ref{services, pod.Namespace, ""})
	}

	configMapNames, secretNames := podspec.References(pod)
	for name := range configMapNames {
		n.add(configMaps, pod.Namespace, name)
	}
	for name := range secretNames {
		n.add(secrets, pod.Namespace, name)
	}
	n.add(serviceAccounts, pod.Namespace, pod.Spec.ServiceAccountName)
	n.add(runtimeClasses, "", ptr.Deref(pod.Spec.RuntimeClassName, ""))

	for _, claim := range pod.Spec.ResourceClaims {
		n.add(resourceClaims, pod.Namespace, ptr.Deref(claim.ResourceClaimName, ""))
	}
	for _, generated := range pod.Status.ResourceClaimStatuses {
		n.add(resourceClaims, pod.Namespace, ptr.Deref(generated.ResourceClaimName, ""))
	}
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		n.add(resourceClaims, pod.Namespace, extended.ResourceClaimName)
	}

	for i := range pod.Spec.Volumes {
		n.addVolume(pod, &pod.Spec.Volumes[i], read)
	}
	return n
}

func (n needs) add(r resource, namespace, name string) {
	if name != "" {
		n.own.Insert(ref{r, namespace, name})
	}
}

// addDriver adds what a CSI driver's calls need.
func (n needs) addDriver(credentials ...*v1.SecretReference) {
	n.shared.Insert(ref{Resource: csiDrivers})
	for _, secret := range credentials {
		if secret != nil {
			n.add(secrets, secret.Namespace, secret.Name)
		}
	}
}

func (n needs) addVolume(pod *v1.Pod, volume *v1.Volume, read map[ref]json.RawMessage) {
	if inline := volume.CSI; inline != nil {
		n.addDriver()
		if secret := inline.NodePublishSecretRef; secret != nil {
			n.add(secrets, pod.Namespace, secret.Name)
		}
	}
	if share := volume.AzureFile; share != nil {
		n.addDriver(&v1.SecretReference{Namespace: pod.Namespace, Name: share.SecretName})
	}

	claim := claimOf(pod, volume)
	n.add(volumeClaims, claim.Namespace, claim.Name)
	bound := boundTo(claim, read)
	n.add(persistentVolumes, "", bound.Name)
	pv := decode[v1.PersistentVolume](read[bound])
	if pv == nil {
		return
	}
	if csi := pv.Spec.CSI; csi != nil {
		n.addDriver(csi.NodeStageSecretRef, csi.NodePublishSecretRef)
	}
	if share := pv.Spec.AzureFile; share != nil {
		n.addDriver(&v1.SecretReference{Namespace: ptr.Deref(share.SecretNamespace, pod.Namespace), Name: share.SecretName})
	}
}

// claimOf returns a ref without a name for a volume that is no claim.
func claimOf(pod *v1.Pod, volume *v1.Volume) ref {
	claim := ref{Resource: volumeClaims, Namespace: pod.Namespace}
	if volume.PersistentVolumeClaim != nil {
		claim.Name = volume.PersistentVolumeClaim.ClaimName
	}
	if volume.Ephemeral != nil {
		claim.Name = ephemeral.VolumeClaimName(pod, volume)
	}
	return claim
}

// boundTo returns a ref without a name unless the claim is known to be bound.
func boundTo(claim ref, read map[ref]json.RawMessage) ref {
	bound := ref{Resource: persistentVolumes}
	if object := decode[v1.PersistentVolumeClaim](read[claim]); object != nil {
		bound.Name = object.Spec.VolumeName
	}
	return bound
}

// updateNeeds follows a change of a pod or of its claims. The caller holds the lock.
func (c *Cache) updateNeeds(e *entry) {
	before := e.needs
	c.setNeeds(e, needsOf(e.pod, e.objects))
	maps.DeleteFunc(e.objects, func(r ref, _ json.RawMessage) bool { return !e.needs.own.Has(r) })

	// A claim is never taken from another pod: it may have been made anew under its name.
	for r := range e.needs.own.Difference(before.own) {
		if !r.Resource.isWatched() {
			continue
		}
		// Any copy will do. They differ only until the object is read, which replaces them all.
		for other := range c.users[r] {
			if object, has := other.objects[r]; has {
				put(&e.objects, r, object)
				break
			}
		}
	}
}

// setNeeds keeps [Cache.users] true. The caller holds the lock.
func (c *Cache) setNeeds(e *entry, n needs) {
	for r := range e.needs.own.Difference(n.own) {
		if c.users[r].Delete(e).Len() == 0 {
			delete(c.users, r)
		}
	}
	for r := range n.own.Difference(e.needs.own) {
		if c.users[r] == nil {
			c.users[r] = sets.New[*entry]()
		}
		c.users[r].Insert(e)
	}
	e.needs = n
}

// attachedVolume returns the name of a volume of the pod that a controller attaches, or "".
// The caller holds the lock.
func (c *Cache) attachedVolume(e *entry) string {
	for i := range e.pod.Spec.Volumes {
		volume := &e.pod.Spec.Volumes[i]
		pv := decode[v1.PersistentVolume](e.objects[boundTo(claimOf(e.pod, volume), e.objects)])
		if isDisk(volume) || pv != nil && c.needsAttaching(&pv.Spec.PersistentVolumeSource) {
			return volume.Name
		}
	}
	return ""
}

func isDisk(v *v1.Volume) bool {
	switch {
	case v.ISCSI != nil, v.FC != nil:
		return true
	case v.AWSElasticBlockStore != nil, v.AzureDisk != nil, v.Cinder != nil, v.GCEPersistentDisk != nil:
		return true
	default:
		return v.PortworxVolume != nil || v.VsphereVolume != nil
	}
}

// needsAttaching is true of any kind that is not known to do without.
func (c *Cache) needsAttaching(source *v1.PersistentVolumeSource) bool {
	var name string
	switch {
	case source.Local != nil, source.HostPath != nil, source.NFS != nil:
		return false
	case source.CSI != nil:
		name = source.CSI.Driver
	case source.AzureFile != nil:
		name = "file.csi.azure.com"
	}
	driver := decode[storagev1.CSIDriver](c.cluster.get(ref{csiDrivers, "", name}))
	return driver == nil || ptr.Deref(driver.Spec.AttachRequired, true)
}
