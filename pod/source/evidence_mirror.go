package source

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

const mirrorListTimeout = 10 * time.Second

// listBoundPods returns the node's pods, or none if there is no client.
func listBoundPods(ctx context.Context, client Client, nodeName string) ([]v1.Pod, error) {
	if client == nil {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, mirrorListTimeout)
	defer cancel()
	list, err := client.Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", nodeName).String()})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// findMirror returns the mirror of the static pod with that UID, or nil.
func findMirror(pods []v1.Pod, name types.NamespacedName, uid types.UID) *v1.Pod {
	for i := range pods {
		if nameOf(&pods[i]) == name && pods[i].Annotations[v1.MirrorPodAnnotationKey] == string(uid) {
			return &pods[i]
		}
	}
	return nil
}

// mirrorEquals reports whether the mirror was made of this pod. What a webhook or a
// LimitRange has added to it can't be told from what the manifest has lost, and counts.
func mirrorEquals(pod, mirror *v1.Pod, started *nodekit.StartedPod) bool {
	labels, annotations := mirror.Labels, mirror.Annotations
	if started != nil {
		labels, annotations = sharedKeys(started.Labels, labels), sharedKeys(started.Annotations, annotations)
	}
	if !sameEntries(pod.Labels, labels) || !sameEntries(pod.Annotations, annotations) {
		return false
	}
	pod, mirror = comparableCopies(pod, mirror, started)
	return equality.Semantic.DeepEqual(pod.Spec, mirror.Spec)
}

// mirrorCovers reports whether the mirror has all that the pod's spec has. Admission
// may have added more to it, at any place in a list.
func mirrorCovers(pod, mirror *v1.Pod, started *nodekit.StartedPod) bool {
	pod, mirror = comparableCopies(pod, mirror, started)
	spec, mirrored := &pod.Spec, &mirror.Spec
	containerName := func(c v1.Container) string { return c.Name }
	dropAdditions(&mirrored.InitContainers, spec.InitContainers, containerName)
	dropAdditions(&mirrored.Containers, spec.Containers, containerName)
	dropAdditions(&mirrored.Volumes, spec.Volumes, func(v v1.Volume) string { return v.Name })
	dropAdditions(&mirrored.Tolerations, spec.Tolerations, func(t v1.Toleration) string { return t.String() })
	for own := range podspec.All(pod) {
		c, found := podspec.Find(mirror, own.Name)
		if !found {
			return false
		}
		dropAdditions(&c.Env, own.Env, func(e v1.EnvVar) string { return e.Name })
		dropAdditions(&c.VolumeMounts, own.VolumeMounts, func(m v1.VolumeMount) string { return m.MountPath })
		if c.ImagePullPolicy == v1.PullAlways { // The plugin AlwaysPullImages sets this.
			c.ImagePullPolicy = own.ImagePullPolicy
		}
	}
	return equality.Semantic.DeepDerivative(spec, mirrored)
}

// dropAdditions removes from a mirror's list the items whose keys the pod's own list lacks.
func dropAdditions[T any](mirrored *[]T, own []T, key func(T) string) {
	*mirrored = slices.DeleteFunc(*mirrored, func(item T) bool {
		return !slices.ContainsFunc(own, func(ownItem T) bool { return key(ownItem) == key(item) })
	})
}

// hasLost reports whether the pod lacks a label, an annotation or a variable that both
// its mirror and the runtime have.
func hasLost(pod, mirror *v1.Pod, started *nodekit.StartedPod) bool {
	if !hasAll(pod.Labels, sharedKeys(started.Labels, mirror.Labels)) {
		return true
	}
	if !hasAll(pod.Annotations, sharedKeys(started.Annotations, mirror.Annotations)) {
		return true
	}
	for own := range podspec.All(pod) {
		mirrored, found := podspec.Find(mirror, own.Name)
		process := started.Containers[own.Name].Process
		if !found || process == nil {
			continue
		}
		for _, variable := range mirrored.Env {
			isOwn := slices.ContainsFunc(own.Env, func(e v1.EnvVar) bool { return e.Name == variable.Name })
			if isOwn || strings.HasPrefix(variable.Name, "KUBERNETES_") { // Agents set these, and so do some webhooks.
				continue
			}
			value, isSet := process.Env[variable.Name]
			if isSet && (variable.ValueFrom != nil || mayExpandTo(variable.Value, value)) {
				return true
			}
		}
	}
	return false
}

// comparableCopies returns copies of both, whose specs are without what any API server does to a mirror.
func comparableCopies(pod, mirror *v1.Pod, started *nodekit.StartedPod) (*v1.Pod, *v1.Pod) {
	pod, mirror = pod.DeepCopy(), mirror.DeepCopy()
	setDefaults(mirror) // The server may be older than these defaults.
	spec, mirrored := &pod.Spec, &mirror.Spec

	fill(&spec.Priority, mirrored.Priority)
	fill(&spec.PreemptionPolicy, mirrored.PreemptionPolicy)
	if spec.RuntimeClassName != nil && spec.Overhead == nil {
		spec.Overhead = mirrored.Overhead
	}
	for _, s := range []*v1.PodSpec{spec, mirrored} {
		s.Tolerations = slices.DeleteFunc(s.Tolerations, isDefaultToleration)
		slices.SortFunc(s.Tolerations, func(a, b v1.Toleration) int { return cmp.Compare(a.String(), b.String()) })
	}
	if started == nil {
		return pod, mirror
	}
	// A mirror's image can be edited, and webhooks do so. The runtime knows better.
	for _, p := range []*v1.Pod{pod, mirror} {
		for c := range podspec.All(p) {
			if started.Containers[c.Name].SpecHash != 0 {
				c.Image = ""
			}
		}
	}
	return pod, mirror
}

// isDefaultToleration matches what the admission plugin DefaultTolerationSeconds adds.
func isDefaultToleration(t v1.Toleration) bool {
	return t.TolerationSeconds != nil && (t.Key == v1.TaintNodeNotReady || t.Key == v1.TaintNodeUnreachable)
}

// sharedKeys returns the entries of a whose keys b has too. Users add to a mirror's labels
// and annotations, and runtimes to a sandbox's. What both have was the manifest's.
func sharedKeys(a, b map[string]string) map[string]string {
	shared := map[string]string{}
	for key, value := range a {
		if _, has := b[key]; has {
			shared[key] = value
		}
	}
	return shared
}

func sameEntries(a, b map[string]string) bool { return hasAll(a, b) && hasAll(b, a) }
