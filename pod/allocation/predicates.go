package allocation

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

func failedPredicate(name, why string) *nodekit.RefusalError {
	return &nodekit.RefusalError{Reason: name, Message: fmt.Sprintf("Predicate %s failed: %s", name, why)}
}

// mismatch says why the pod doesn't belong on the node, however empty, or nil.
func mismatch(pod *v1.Pod, node *v1.Node) *nodekit.RefusalError {
	// A term that can't be parsed matches nothing.
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node); !matches {
		return failedPredicate("NodeAffinity", "node(s) didn't match Pod's node affinity/selector")
	}
	evicts := func(taint *v1.Taint) bool { return taint.Effect == v1.TaintEffectNoExecute && !nodekit.IsStatic(pod) }
	if taint, found := scheduling.FindMatchingUntoleratedTaint(logr.Discard(), node.Spec.Taints, pod.Spec.Tolerations, evicts, true); found {
		return failedPredicate("TaintToleration", fmt.Sprintf("node(s) had taints that the pod didn't tolerate (%s)", taint.ToString()))
	}
	return nil
}

func hostPorts(pod *v1.Pod) iter.Seq[v1.ContainerPort] {
	return func(yield func(v1.ContainerPort) bool) {
		for c := range podspec.All(pod) {
			for _, port := range c.Ports {
				if port.HostPort > 0 && (c.Kind == podspec.App || c.Kind == podspec.Sidecar) && !yield(port) {
					return
				}
			}
		}
	}
}

// portClash says which of the pod's host ports another pod has, or nil.
func portClash(pod *v1.Pod, others iter.Seq[*entry]) *nodekit.RefusalError {
	const anyAddress = "0.0.0.0"
	type key struct {
		port     int32
		protocol v1.Protocol
	}
	keyOf := func(p v1.ContainerPort) key { return key{p.HostPort, cmp.Or(p.Protocol, v1.ProtocolTCP)} }
	wanted := map[key][]string{}
	for port := range hostPorts(pod) {
		wanted[keyOf(port)] = append(wanted[keyOf(port)], cmp.Or(port.HostIP, anyAddress))
	}
	if len(wanted) == 0 {
		return nil
	}
	for other := range others {
		for port := range hostPorts(other.allocated) {
			taken := cmp.Or(port.HostIP, anyAddress)
			if slices.ContainsFunc(wanted[keyOf(port)], func(ip string) bool { return ip == taken || ip == anyAddress || taken == anyAddress }) {
				return failedPredicate("NodePorts", fmt.Sprintf("node(s) didn't have free ports for the requested pod ports (%d)", port.HostPort))
			}
		}
	}
	return nil
}
