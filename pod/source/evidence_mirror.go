package source

import (
	"cmp"
	"context"
	"slices"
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
		// Users add to the mirror's, and runtimes to the sandbox's. What both have was the manifest's.
		labels, annotations = sharedKeys(started.Labels, labels), sharedKeys(started.Annotations, annotations)
	}
	if !sameEntries(pod.Labels, labels) || !sameEntries(pod.Annotations, annotations) {
		return false
	}
	spec, mirrored := comparableSpecs(pod, mirror, started)
	return equality.Semantic.DeepEqual(spec, mirrored)
}

// mirrorCovers reports whether the mirror has all that the pod's spec has, and perhaps more.
func mirrorCovers(pod, mirror *v1.Pod, started *nodekit.StartedPod) bool {
	spec, mirrored := comparableSpecs(pod, mirror, started)
	return equality.Semantic.DeepDerivative(spec, mirrored)
}

// comparableSpecs returns copies of both specs, without what any API server does to a mirror.
func comparableSpecs(pod, mirror *v1.Pod, started *nodekit.StartedPod) (spec, mirrored *v1.PodSpec) {
	pod, mirror = pod.DeepCopy(), mirror.DeepCopy()
	setDefaults(mirror) // The server may be older than these defaults.
	spec, mirrored = &pod.Spec, &mirror.Spec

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
		return spec, mirrored
	}
	// A mirror's image can be edited, and webhooks do so. The runtime knows better.
	for _, p := range []*v1.Pod{pod, mirror} {
		for c := range podspec.All(p) {
			if started.Containers[c.Name].SpecHash != 0 {
				c.Image = ""
			}
		}
	}
	return spec, mirrored
}

// isDefaultToleration matches what the admission plugin DefaultTolerationSeconds adds.
func isDefaultToleration(t v1.Toleration) bool {
	return t.TolerationSeconds != nil && (t.Key == v1.TaintNodeNotReady || t.Key == v1.TaintNodeUnreachable)
}

// sharedKeys returns the entries of a whose keys b has too.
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
