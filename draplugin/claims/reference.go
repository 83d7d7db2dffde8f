package claims

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
)

func usesClaims(pod *v1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}

// podReference is a pod's reference to a ResourceClaim in its namespace.
type podReference struct {
	claim string
	// generated claims must be owned by the pod or its group.
	generated bool
}

// podReferences fails while a claim has yet to be made from its template.
func podReferences(pod *v1.Pod) ([]podReference, error) {
	var refs []podReference
	for i := range pod.Spec.ResourceClaims {
		name, generated, err := resourceclaim.Name(pod, &pod.Spec.ResourceClaims[i])
		if err != nil {
			return nil, fmt.Errorf("spec.resourceClaims[%d]: %w", i, err)
		}
		if name != nil {
			refs = append(refs, podReference{*name, generated})
		}
	}
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		refs = append(refs, podReference{extended.ResourceClaimName, true})
	}
	return refs, nil
}

// check returns why the pod may not use the claim.
func (ref podReference) check(pod *v1.Pod, claim *resourcev1.ResourceClaim) error {
	if ref.generated {
		if err := resourceclaim.IsForPod(pod, claim, true); err != nil {
			return err
		}
	}
	switch {
	case claim.Status.Allocation == nil:
		return fmt.Errorf("ResourceClaim %s is not allocated", claim.Name)
	case !resourceclaim.IsReservedForPod(pod, claim, true):
		return fmt.Errorf("ResourceClaim %s is not reserved for this pod", claim.Name)
	}
	return nil
}

// containerReference is a container's reference to some of a claim's devices.
type containerReference struct {
	claim string
	// request is empty for all of them.
	request string
	// resource is the name under which the container's status lists them.
	resource v1.ResourceName
}

// containerReferences leaves out claims that the pod turned out not to need, and
// those that are not yet made, without which it can't have been prepared.
func containerReferences(pod *v1.Pod, c *v1.Container) []containerReference {
	var refs []containerReference
	for _, use := range c.Resources.Claims {
		i := slices.IndexFunc(pod.Spec.ResourceClaims, func(c v1.PodResourceClaim) bool { return c.Name == use.Name })
		if i < 0 {
			continue
		}
		name, _, err := resourceclaim.Name(pod, &pod.Spec.ResourceClaims[i])
		if err != nil || name == nil {
			continue
		}
		resource := "claim:" + use.Name
		if use.Request != "" {
			resource += "/" + use.Request
		}
		refs = append(refs, containerReference{*name, use.Request, v1.ResourceName(resource)})
	}
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		for _, mapping := range extended.RequestMappings {
			if mapping.ContainerName == c.Name {
				// Under the resource's own name, which an API server of any version accepts.
				refs = append(refs, containerReference{extended.ResourceClaimName, mapping.RequestName, v1.ResourceName(mapping.ResourceName)})
			}
		}
	}
	return refs
}

// covers reports whether the reference takes in the device. A device that names no
// request belongs to all, and one for a subrequest belongs to its request.
func (ref containerReference) covers(d device) bool {
	return ref.request == "" || len(d.RequestNames) == 0 || slices.ContainsFunc(d.RequestNames, func(name string) bool {
		return resourceclaim.BaseRequestRef(name) == resourceclaim.BaseRequestRef(ref.request)
	})
}
