package agent

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/source"
)

// Check lists what the agent would not support on this node, one finding a line. It
// changes nothing, so it can run beside the agent that it is to replace.
func (a *Agent) Check(ctx context.Context) (findings []string, err error) {
	if a.parts.host != nil {
		if err := a.parts.host.Check(); err != nil {
			findings = append(findings, err.Error())
		}
	}
	static := a.parts.Sources.Preview(ctx)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for _, err := range static.Refused {
		findings = append(findings, "manifest "+err.Error())
	}
	undescribed, err := a.undescribedPods(ctx, static)
	if err != nil {
		return nil, err
	}
	findings = append(findings, undescribed...)
	bound, err := a.boundPods(ctx)
	if err != nil {
		return nil, err
	}
	for _, pod := range slices.Concat(static.Pods, bound) {
		if err := a.node.CheckPod(ctx, pod); err != nil {
			findings = append(findings, fmt.Sprintf("pod %s/%s: %v", pod.Namespace, pod.Name, err))
		}
	}
	return findings, nil
}

// undescribedPods has a finding for each static pod that runs, and would be stopped or recreated.
func (a *Agent) undescribedPods(ctx context.Context, static source.Preview) (findings []string, err error) {
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for sandbox, err := range a.parts.CRI.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, err
		}
		running := sandbox.Metadata
		if reason, isReplaced := static.Replaced[types.UID(running.Uid)]; isReplaced {
			findings = append(findings, fmt.Sprintf("pod %s/%s: %s, so it would be recreated", running.Namespace, running.Name, reason))
			continue
		}
		origin := nodekit.PodSource(sandbox.Annotations[nodekit.SourceAnnotation])
		describes := func(pod *v1.Pod) bool { return pod.Namespace == running.Namespace && pod.Name == running.Name }
		if !origin.Static() || slices.ContainsFunc(static.Pods, describes) {
			continue
		}
		finding := fmt.Sprintf("pod %s/%s: no manifest that the agent reads describes it, so it would be stopped", running.Namespace, running.Name)
		if origin == nodekit.SourceHTTP && a.parts.Config.StaticPodURL != "" {
			finding += " once staticPodURL gives a good answer that lacks it"
		}
		findings = append(findings, finding)
	}
	return findings, nil
}

// boundPods returns the API server's pods that are on this node and have not ended.
func (a *Agent) boundPods(ctx context.Context) (pods []*v1.Pod, err error) {
	if a.parts.Client == nil {
		return nil, nil
	}
	list, err := a.parts.Client.Pods("").List(ctx, metav1.ListOptions{
		FieldSelector: fmt.Sprintf("spec.nodeName=%s,status.phase!=%s,status.phase!=%s", a.parts.Config.NodeName, v1.PodSucceeded, v1.PodFailed),
	})
	if err != nil {
		return nil, err
	}
	for _, pod := range list.Items {
		if !metav1.HasAnnotation(pod.ObjectMeta, v1.MirrorPodAnnotationKey) {
			pods = append(pods, &pod)
		}
	}
	return pods, nil
}
