package nodekit

import (
	"encoding/json"
	"hash/fnv"
	"io"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/dump"
)

// IsMirrored reports whether the node's own copy of a pod came from a source other than
// the API server, which then has at most a mirror of it.
func IsMirrored(pod *v1.Pod) bool { return sourceOf(pod).Mirrored() }

// IsStatic reports whether the node's own copy of a pod came from a manifest. A pod of a
// vendor's source is mirrored, but not static.
func IsStatic(pod *v1.Pod) bool { return sourceOf(pod).Static() }

func sourceOf(pod *v1.Pod) PodSource { return PodSource(pod.Annotations[SourceAnnotation]) }

// IsCritical reports whether a pod is static or has a system priority class. Such a
// pod is never evicted, and may preempt others.
func IsCritical(pod *v1.Pod) bool {
	const systemCritical = 2_000_000_000
	if IsStatic(pod) {
		return true
	}
	if priority := pod.Spec.Priority; priority != nil {
		return *priority >= systemCritical
	}
	// Only an API server turns the name into a number.
	class := pod.Spec.PriorityClassName
	return class == "system-node-critical" || class == "system-cluster-critical"
}

// IsSidecar reports whether an init container runs beside the app containers.
func IsSidecar(initContainer *v1.Container) bool {
	policy := initContainer.RestartPolicy
	return policy != nil && *policy == v1.ContainerRestartPolicyAlways
}

// ContainerHash is the kubelet's hash of the parts of a container's spec whose
// change replaces the container. It is never computed differently, so that a
// node can change agents without restarting anything.
func ContainerHash(c *v1.Container) uint32 {
	encoded, _ := json.Marshal(map[string]string{"image": c.Image, "name": c.Name}) // Strings always encode.
	hash := fnv.New32a()
	_, _ = io.WriteString(hash, dump.ForHash(encoded))
	return hash.Sum32()
}

// QOSClass returns the class that the API server gave the pod or, if it has
// none yet, the one that follows from its requests and limits.
func QOSClass(pod *v1.Pod) v1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	if r := pod.Spec.Resources; r != nil {
		if class := resourceClass(r); class != v1.PodQOSBestEffort {
			return class
		}
	}
	class := v1.PodQOSBestEffort
	for i, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		own := resourceClass(&c.Resources)
		if i > 0 && own != class {
			return v1.PodQOSBurstable
		}
		class = own
	}
	return class
}

func resourceClass(r *v1.ResourceRequirements) v1.PodQOSClass {
	asked, guaranteed := false, true
	for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
		limit := r.Limits[name]
		request, ok := r.Requests[name]
		if !ok {
			request = limit // as an API server would have set it
		}
		if request.Sign() > 0 || limit.Sign() > 0 {
			asked = true
		}
		if limit.Sign() <= 0 || request.Cmp(limit) != 0 {
			guaranteed = false
		}
	}
	switch {
	case guaranteed:
		return v1.PodQOSGuaranteed
	case asked:
		return v1.PodQOSBurstable
	default:
		return v1.PodQOSBestEffort
	}
}
