// Package downward reads the values of the downward API, which variables and
// volumes must report alike.
package downward

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit/internal/podspec"
)

// Field returns a field of the pod's metadata or spec. The addresses in the
// status are the caller's concern.
func Field(pod *v1.Pod, path string) (string, error) {
	switch path {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "metadata.labels":
		return formatMap(pod.Labels), nil
	case "metadata.annotations":
		return formatMap(pod.Annotations), nil
	case "spec.nodeName", "spec.host": // The API server still accepts the old name.
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	}
	if subscripted, ok := strings.CutSuffix(path, "']"); ok {
		if key, ok := strings.CutPrefix(subscripted, "metadata.labels['"); ok {
			return pod.Labels[key], nil
		}
		if key, ok := strings.CutPrefix(subscripted, "metadata.annotations['"); ok {
			return pod.Annotations[key], nil
		}
	}
	return "", fmt.Errorf("fieldRef.fieldPath %q is not supported", path)
}

func formatMap(m map[string]string) string {
	lines := make([]string, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		lines = append(lines, key+"="+strconv.Quote(m[key]))
	}
	return strings.Join(lines, "\n")
}

// Resource returns a request or limit of the container that the selector
// names, or else of self, in units of the divisor and rounded up. A missing
// limit is the pod's, or else the node's allocatable amount.
func Resource(pod *v1.Pod, self *v1.Container, selector *v1.ResourceFieldSelector, allocatable v1.ResourceList) (string, error) {
	container := self
	if selector.ContainerName != "" || self == nil {
		named, ok := podspec.Find(pod, selector.ContainerName)
		if !ok {
			return "", fmt.Errorf("resourceFieldRef.containerName: the pod has no container %q", selector.ContainerName)
		}
		container = named.Container
	}

	list, suffix, _ := strings.Cut(selector.Resource, ".")
	name := v1.ResourceName(suffix)
	overcommitted := name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage
	knownList := list == "requests" || list == "limits"
	knownResource := overcommitted || strings.HasPrefix(suffix, v1.ResourceHugePagesPrefix)
	if !knownList || !knownResource {
		return "", fmt.Errorf("resourceFieldRef.resource %q is not supported", selector.Resource)
	}

	amount := container.Resources.Requests[name]
	if list == "limits" {
		amount = container.Resources.Limits[name]
		if amount.IsZero() && overcommitted && pod.Spec.Resources != nil {
			amount = pod.Spec.Resources.Limits[name]
		}
		if amount.IsZero() && overcommitted {
			amount = allocatable[name]
		}
	}

	divisor := selector.Divisor
	if divisor.Sign() <= 0 {
		divisor = *resource.NewQuantity(1, resource.DecimalSI)
	}
	var scale resource.Scale
	if name == v1.ResourceCPU {
		scale = resource.Milli
	}
	units := math.Ceil(float64(amount.ScaledValue(scale)) / float64(divisor.ScaledValue(scale)))
	return strconv.FormatFloat(units, 'f', 0, 64), nil
}
