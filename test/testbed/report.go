package testbed

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// Summary describes a pod's status in one line, such as
//
//	Running, ready, 10.201.1.2: setup exited 0, web running (2 restarts)
func Summary(pod *v1.Pod) string {
	facts := []string{string(cmp.Or(pod.Status.Phase, v1.PodPending))}
	if pod.Status.Reason != "" {
		facts = append(facts, pod.Status.Reason)
	}
	if IsReady(pod) {
		facts = append(facts, "ready")
	}
	if pod.DeletionTimestamp != nil {
		facts = append(facts, "terminating")
	}
	if pod.Status.PodIP != "" {
		facts = append(facts, pod.Status.PodIP)
	}
	var containers []string
	for _, status := range containerStatuses(pod) {
		containers = append(containers, containerSummary(status))
	}
	return strings.TrimSuffix(strings.Join(facts, ", ")+": "+strings.Join(containers, ", "), ": ")
}

func containerSummary(status v1.ContainerStatus) string {
	summary := status.Name
	switch state := status.State; {
	case state.Terminated != nil:
		summary += fmt.Sprintf(" exited %d", state.Terminated.ExitCode)
	case state.Running != nil:
		summary += " running"
	case state.Waiting != nil:
		summary += " " + cmp.Or(state.Waiting.Reason, "waiting")
	}
	switch status.RestartCount {
	case 0:
		return summary
	case 1:
		return summary + " (1 restart)"
	default:
		return fmt.Sprintf("%s (%d restarts)", summary, status.RestartCount)
	}
}

// report is what a failed test prints about a pod.
func (p *Pod) report() string {
	versions, _ := p.recorder.since(0)
	if len(versions) == 0 {
		return fmt.Sprintf("pod %s never existed", p)
	}
	var b strings.Builder
	fmt.Fprintf(&b, "pod %s\nhistory:", p)
	for _, v := range versions {
		fmt.Fprintf(&b, "\n  %s %s", v.seen.Format("15:04:05.000"), Summary(v.pod))
		if v.gone {
			b.WriteString(" (gone)")
		}
	}
	last := versions[len(versions)-1].pod
	fmt.Fprintf(&b, "\nlast status:\n%s\nevents:", asYAML(last.Status))

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	events, err := p.events(ctx)
	if err != nil {
		fmt.Fprintf(&b, " %v", err)
	}
	for _, e := range events {
		fmt.Fprintf(&b, "\n  %s %s x%d %s: %s", e.Type, e.Reason, e.Count, e.InvolvedObject.FieldPath, e.Message)
	}
	return b.String() + p.agent().logTail(p.String(), string(last.UID))
}

// asYAML returns indented lines.
func asYAML[T v1.Node | v1.PodStatus](value T) string {
	content, err := yaml.Marshal(value)
	if err != nil {
		return err.Error()
	}
	return "  " + strings.ReplaceAll(strings.TrimSpace(string(content)), "\n", "\n  ")
}
