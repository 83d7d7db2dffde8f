package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

func table(pods map[types.UID]*v1.Pod) string {
	var out strings.Builder
	columns := tabwriter.NewWriter(&out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(columns, "NAMESPACE\tNAME\tREADY\tSTATUS\tRESTARTS\tIP\tSOURCE")
	for _, pod := range slices.SortedFunc(maps.Values(pods), byName) {
		ready, total, restarts := count(pod)
		fmt.Fprintf(columns, "%s\t%s\t%d/%d\t%s\t%d\t%s\t%s\n", cell(pod.Namespace), cell(pod.Name), ready, total,
			cell(summary(pod)), restarts, cell(pod.Status.PodIP), cell(pod.Annotations[nodekit.SourceAnnotation]))
	}
	columns.Flush()
	return out.String()
}

func byName(a, b *v1.Pod) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
}

// cell keeps text from steering the terminal.
func cell(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, cmp.Or(text, "-"))
}

// count covers the app containers and sidecars.
func count(pod *v1.Pod) (ready, total int, restarts int32) {
	lasting := map[string]bool{}
	for _, c := range pod.Spec.Containers {
		lasting[c.Name] = true
	}
	for _, c := range pod.Spec.InitContainers {
		if nodekit.IsSidecar(&c) {
			lasting[c.Name] = true
		}
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if lasting[status.Name] {
			restarts += status.RestartCount
			if status.Ready {
				ready++
			}
		}
	}
	return ready, len(lasting), restarts
}

// summary is the one word that says most about a pod.
func summary(pod *v1.Pod) string {
	status := &pod.Status
	if status.Phase == v1.PodSucceeded || status.Phase == v1.PodFailed {
		return cmp.Or(status.Reason, string(status.Phase))
	}
	if pod.DeletionTimestamp != nil {
		return "Terminating"
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		if waiting := c.State.Waiting; waiting != nil && waiting.Reason != "" {
			return waiting.Reason
		}
	}
	return string(cmp.Or(status.Phase, v1.PodPending))
}
