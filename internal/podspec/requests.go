package podspec

import (
	"maps"

	v1 "k8s.io/api/core/v1"
)

// Requests returns a container's requests as an API server would have defaulted them:
// a limit without a request is also the request. The result is read-only.
func Requests(c *v1.Container) v1.ResourceList {
	if !lacksRequest(c) {
		return c.Resources.Requests
	}
	requests := maps.Clone(c.Resources.Limits)
	maps.Copy(requests, c.Resources.Requests)
	return requests
}

func lacksRequest(c *v1.Container) bool {
	for name := range c.Resources.Limits {
		if _, ok := c.Resources.Requests[name]; !ok {
			return true
		}
	}
	return false
}

// WithRequests returns the pod itself, or a copy if [Requests] differs for a container.
func WithRequests(pod *v1.Pod) *v1.Pod {
	defaulted := pod
	for c := range All(pod) {
		if c.Kind != Ephemeral && lacksRequest(c.Container) {
			defaulted = pod.DeepCopy()
			break
		}
	}
	if defaulted == pod {
		return pod
	}
	for _, containers := range [][]v1.Container{defaulted.Spec.InitContainers, defaulted.Spec.Containers} {
		for i := range containers {
			containers[i].Resources.Requests = Requests(&containers[i])
		}
	}
	return defaulted
}
