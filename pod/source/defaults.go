package source

import (
	"strings"

	"github.com/distribution/reference"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/nodekit/nodekit/internal/podspec"
)

// fill gives a field a value unless it has one.
func fill[T comparable](field *T, value T) {
	var zero T
	if *field == zero {
		*field = value
	}
}

// setDefaults does to a pod what the API server's defaulting does, which
// k8s.io/api doesn't ship. Fields that a static pod may not use are left out, and
// so are those of volumes on network storage.
func setDefaults(pod *v1.Pod) {
	spec := &pod.Spec
	fill(&spec.RestartPolicy, v1.RestartPolicyAlways)
	fill(&spec.DNSPolicy, v1.DNSClusterFirst)
	fill(&spec.SchedulerName, v1.DefaultSchedulerName)
	fill(&spec.SecurityContext, &v1.PodSecurityContext{})
	fill(&spec.EnableServiceLinks, new(v1.DefaultEnableServiceLinks))
	fill(&spec.ServiceAccountName, spec.DeprecatedServiceAccount)
	fill(&spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))
	if *spec.TerminationGracePeriodSeconds < 0 {
		*spec.TerminationGracePeriodSeconds = 1
	}
	for i := range spec.Volumes {
		defaultVolume(&spec.Volumes[i].VolumeSource)
	}
	for c := range podspec.All(pod) {
		defaultContainer(c.Container, spec.HostNetwork)
	}
	roundUp(spec.Overhead)
	if spec.Resources != nil {
		defaultPodResources(pod)
	}
}

func defaultContainer(c *v1.Container, hostNetwork bool) {
	fill(&c.ImagePullPolicy, pullPolicyFor(c.Image))
	fill(&c.TerminationMessagePath, v1.TerminationMessagePathDefault)
	fill(&c.TerminationMessagePolicy, v1.TerminationMessageReadFile)
	for i := range c.Ports {
		fill(&c.Ports[i].Protocol, v1.ProtocolTCP)
		if hostNetwork {
			fill(&c.Ports[i].HostPort, c.Ports[i].ContainerPort)
		}
	}
	for _, env := range c.Env {
		if from := env.ValueFrom; from != nil {
			defaultFieldRef(from.FieldRef)
			if from.FileKeyRef != nil {
				fill(&from.FileKeyRef.Optional, new(false))
			}
		}
	}
	roundUp(c.Resources.Limits)
	roundUp(c.Resources.Requests)
	for name, limit := range c.Resources.Limits {
		fillResource(&c.Resources.Requests, name, limit)
	}
	for _, probe := range []*v1.Probe{c.StartupProbe, c.LivenessProbe, c.ReadinessProbe} {
		defaultProbe(probe)
	}
	if c.Lifecycle != nil {
		for _, handler := range []*v1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if handler != nil {
				defaultHTTPGet(handler.HTTPGet)
			}
		}
	}
}

func pullPolicyFor(image string) v1.PullPolicy {
	if named, err := reference.ParseNormalizedNamed(image); err == nil {
		if tagged, ok := reference.TagNameOnly(named).(reference.Tagged); ok && tagged.Tag() == "latest" {
			return v1.PullAlways
		}
	}
	return v1.PullIfNotPresent
}

func defaultProbe(probe *v1.Probe) {
	if probe == nil {
		return
	}
	fill(&probe.TimeoutSeconds, 1)
	fill(&probe.PeriodSeconds, 10)
	fill(&probe.SuccessThreshold, 1)
	fill(&probe.FailureThreshold, 3)
	defaultHTTPGet(probe.HTTPGet)
	if probe.GRPC != nil {
		fill(&probe.GRPC.Service, new(""))
	}
}

func defaultHTTPGet(get *v1.HTTPGetAction) {
	if get != nil {
		fill(&get.Path, "/")
		fill(&get.Scheme, v1.URISchemeHTTP)
	}
}

func defaultFieldRef(ref *v1.ObjectFieldSelector) {
	if ref != nil {
		fill(&ref.APIVersion, "v1")
	}
}

func defaultVolume(source *v1.VolumeSource) {
	fill(source, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	if s := source.HostPath; s != nil {
		fill(&s.Type, new(v1.HostPathUnset))
	}
	if s := source.Image; s != nil {
		fill(&s.PullPolicy, pullPolicyFor(s.Reference))
	}
	if s := source.DownwardAPI; s != nil {
		fill(&s.DefaultMode, new(v1.DownwardAPIVolumeSourceDefaultMode))
		for _, item := range s.Items {
			defaultFieldRef(item.FieldRef)
		}
	}
	if s := source.Projected; s != nil {
		fill(&s.DefaultMode, new(v1.ProjectedVolumeSourceDefaultMode))
		for _, projection := range s.Sources {
			if projection.DownwardAPI != nil {
				for _, item := range projection.DownwardAPI.Items {
					defaultFieldRef(item.FieldRef)
				}
			}
		}
	}
}

// defaultPodResources completes spec.resources, once the containers' are complete.
func defaultPodResources(pod *v1.Pod) {
	own := pod.Spec.Resources
	roundUp(own.Limits)
	roundUp(own.Requests)
	if len(own.Limits)+len(own.Requests) == 0 {
		return
	}
	for name, sum := range resourcehelper.AggregateContainerLimits(pod, resourcehelper.PodResourcesOptions{}) {
		if _, requested := own.Requests[name]; isHugePages(name) && !requested {
			fillResource(&own.Limits, name, sum)
		}
	}
	if len(own.Limits) == 0 {
		return
	}
	for name, sum := range resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{}) {
		if name == v1.ResourceCPU || name == v1.ResourceMemory {
			fillResource(&own.Requests, name, sum)
		}
	}
	for name, limit := range own.Limits {
		if resourcehelper.IsSupportedPodLevelResource(name) {
			fillResource(&own.Requests, name, limit)
		}
	}
}

func isHugePages(name v1.ResourceName) bool {
	return strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

func fillResource(list *v1.ResourceList, name v1.ResourceName, amount resource.Quantity) {
	if *list == nil {
		*list = v1.ResourceList{}
	}
	if _, ok := (*list)[name]; !ok {
		(*list)[name] = amount.DeepCopy()
	}
}

func roundUp(list v1.ResourceList) {
	for name, amount := range list {
		amount.RoundUp(resource.Milli)
		list[name] = amount
	}
}
