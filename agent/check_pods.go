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
	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/pod/source"
)

// checkStaticPods reads the manifests, and holds them against what runs.
func (a *Agent) checkStaticPods(ctx context.Context) (report preflight.Report) {
	static := a.parts.Sources.Preview(ctx)
	for _, err := range static.Refused {
		report = append(report, differs(fmt.Errorf("manifest %w", err), "No pod is started from it."))
	}
	undescribed, err := a.undescribedPods(ctx, static)
	if err != nil {
		report = append(report, differs(fmt.Errorf("listing the runtime's pods: %w", err), "Which static pods would be stopped is unknown."))
	}
	return slices.Concat(report, undescribed, a.checkPods(ctx, static.Pods))
}

// checkPods has a finding for each pod that a hook could never provide for.
func (a *Agent) checkPods(ctx context.Context, pods []*v1.Pod) (report preflight.Report) {
	for _, pod := range pods {
		if err := a.node.CheckPod(ctx, pod); err != nil {
			report = append(report, differs(fmt.Errorf("pod %s/%s: %w", pod.Namespace, pod.Name, err),
				"What runs of it is left running, but no container of it is started."))
		}
	}
	return report
}

// undescribedPods has a finding for each pod that runs, and would be stopped or recreated. It
// leaves those of the API server to checkCluster, if there is one.
func (a *Agent) undescribedPods(ctx context.Context, static source.Preview) (findings preflight.Report, err error) {
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for sandbox, err := range a.parts.CRI.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, err
		}
		running := sandbox.Metadata
		if reason, isReplaced := static.Replaced[types.UID(running.Uid)]; isReplaced {
			findings = append(findings, differs(fmt.Errorf("pod %s/%s: %s", running.Namespace, running.Name, reason), "It is recreated."))
			continue
		}
		origin := nodekit.PodSource(sandbox.Annotations[nodekit.SourceAnnotation])
		if origin == nodekit.SourceAPI && a.parts.Client == nil {
			problem := fmt.Errorf("pod %s/%s: it is the API server's, and there is no --kubeconfig", running.Namespace, running.Name)
			findings = append(findings, differs(problem, "It is stopped."))
			continue
		}
		describes := func(pod *v1.Pod) bool { return pod.Namespace == running.Namespace && pod.Name == running.Name }
		if !origin.Static() || slices.ContainsFunc(static.Pods, describes) {
			continue
		}
		problem := fmt.Errorf("pod %s/%s: no manifest that the agent reads describes it", running.Namespace, running.Name)
		consequence := "It is stopped."
		if origin == nodekit.SourceHTTP && a.parts.Config.StaticPodURL != "" {
			consequence = "It is stopped once staticPodURL gives a good answer that lacks it."
		}
		findings = append(findings, differs(problem, consequence))
	}
	return findings, nil
}

// boundPods returns the API server's pods that are on this node and have not ended.
func (a *Agent) boundPods(ctx context.Context) (pods []*v1.Pod, err error) {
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
