package deviceplugin

import (
	"maps"
	"math"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/nodekit/nodekit/internal/podspec"
)

// A slot is one container's use of one resource.
type slot struct {
	container string
	resource  v1.ResourceName
}

// A demand is a container's limit of an extended resource, which may be a plugin's.
type demand struct {
	slot
	count int
	of    podspec.Container
}

// demandsOf lists a pod's demands in the order in which its containers start.
func demandsOf(pod *v1.Pod) (demands []demand) {
	for c := range podspec.All(pod) {
		demands = append(demands, demandsOfContainer(pod, c)...)
	}
	return demands
}

func demandsOfContainer(pod *v1.Pod, c podspec.Container) (demands []demand) {
	for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
		limit := c.Resources.Limits[name]
		if !hasOwnDomain(name) || limit.Sign() <= 0 || isClaimed(pod, slot{c.Name, name}) {
			continue
		}
		count := math.MaxInt32
		if limit.CmpInt64(math.MaxInt32) < 0 {
			count = int(limit.Value())
		}
		demands = append(demands, demand{slot{c.Name, name}, count, c})
	}
	return demands
}

// isClaimed reports whether the scheduler has met a demand with a resource claim.
func isClaimed(pod *v1.Pod, s slot) bool {
	claim := pod.Status.ExtendedResourceClaimStatus
	return claim != nil && slices.ContainsFunc(claim.RequestMappings, func(m v1.ContainerExtendedResourceRequest) bool {
		return m.ContainerName == s.container && m.ResourceName == string(s.resource)
	})
}

func hasOwnDomain(name v1.ResourceName) bool {
	return strings.Contains(string(name), "/") && !strings.Contains(string(name), v1.ResourceDefaultNamespacePrefix)
}

// isExtended is the API server's rule. The name must also be usable in a quota.
func isExtended(name v1.ResourceName) bool {
	const quota = v1.DefaultResourceRequestsPrefix
	return hasOwnDomain(name) && !strings.HasPrefix(string(name), quota) && len(validation.IsQualifiedName(quota+string(name))) == 0
}
