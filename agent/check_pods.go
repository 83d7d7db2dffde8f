package agent

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/pod/source"
)

const isStopped = "It is stopped."

// checkStaticPods reads the manifests, and holds them against what runs.
func (a *Agent) checkStaticPods(ctx context.Context) (report preflight.Report) {
	static := a.parts.Sources.Preview(ctx)
	for _, err := range static.Refused {
		report = append(report, differs(fmt.Errorf("manifest %w", err), "What is refused starts no pod, and changes none."))
	}
	sandboxes, err := a.runningSandboxes(ctx)
	if err != nil {
		report = append(report, differs(fmt.Errorf("listing the runtime's pods: %w", err), "Which pods would be stopped is unknown."))
	}
	return slices.Concat(report, a.undescribedPods(sandboxes, static), a.checkPods(ctx, static.Pods))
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

// runningSandboxes lists what a start could stop.
func (a *Agent) runningSandboxes(ctx context.Context) (sandboxes []*runtimeapi.PodSandbox, err error) {
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for sandbox, err := range a.parts.CRI.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, err
		}
		sandboxes = append(sandboxes, sandbox)
	}
	return sandboxes, nil
}

func sourceOf(sandbox *runtimeapi.PodSandbox) nodekit.PodSource {
	return nodekit.PodSource(sandbox.Annotations[nodekit.SourceAnnotation])
}

func aboutSandbox(sandbox *runtimeapi.PodSandbox, problem, consequence string) preflight.Finding {
	return differs(fmt.Errorf("pod %s/%s: %s", sandbox.Metadata.Namespace, sandbox.Metadata.Name, problem), consequence)
}

// undescribedPods has a finding for each pod that runs, and would be stopped or recreated. It
// leaves those of the API server to checkBoundPods, if there is one.
func (a *Agent) undescribedPods(sandboxes []*runtimeapi.PodSandbox, static source.Preview) (findings preflight.Report) {
	const undescribed = "no manifest that the agent reads describes it"
	for _, sandbox := range sandboxes {
		running, origin := sandbox.Metadata, sourceOf(sandbox)
		describes := func(pod *v1.Pod) bool { return pod.Namespace == running.Namespace && pod.Name == running.Name }
		reason, isReplaced := static.Replaced[types.UID(running.Uid)]
		switch {
		case isReplaced:
			findings = append(findings, aboutSandbox(sandbox, reason, "It is recreated."))
		case origin == nodekit.SourceAPI && a.parts.Client == nil:
			findings = append(findings, aboutSandbox(sandbox, "it is the API server's, and there is no --kubeconfig", isStopped))
		case !origin.Static(), slices.ContainsFunc(static.Pods, describes):
		case origin == nodekit.SourceFile && static.FilesUnknown:
		case origin == nodekit.SourceHTTP && a.parts.Config.StaticPodURL != "":
			findings = append(findings, aboutSandbox(sandbox, undescribed, "It is stopped once staticPodURL gives a good answer that lacks it."))
		default:
			findings = append(findings, aboutSandbox(sandbox, undescribed, isStopped))
		}
	}
	return findings
}

// checkBoundPods holds the API server's pods for this node against the hooks, and against what runs.
func (a *Agent) checkBoundPods(ctx context.Context) (report preflight.Report) {
	// These come first, so that none is newer than the list. checkStaticPods reports a failure.
	sandboxes, _ := a.runningSandboxes(ctx)
	list, err := a.parts.Client.Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + a.parts.Config.NodeName})
	if err != nil {
		return preflight.Report{a.cutOff(fmt.Errorf("listing the node's pods: %w", err))}
	}
	bound := sets.New[string]()
	var unended []*v1.Pod
	for _, pod := range list.Items {
		bound.Insert(string(pod.UID))
		ended := pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
		if !ended && !metav1.HasAnnotation(pod.ObjectMeta, v1.MirrorPodAnnotationKey) {
			unended = append(unended, &pod)
		}
	}
	for _, sandbox := range sandboxes {
		if sourceOf(sandbox) == nodekit.SourceAPI && !bound.Has(sandbox.Metadata.Uid) {
			report = append(report, aboutSandbox(sandbox, "the API server does not have it for the Node "+a.parts.Config.NodeName, isStopped))
		}
	}
	return append(report, a.checkPods(ctx, unended)...)
}
