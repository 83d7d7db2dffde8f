package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

// check lists what the agent would not support on this node, and changes nothing.
func (a *agent) check(ctx context.Context, findings []string) error {
	a.cfg.BootstrapKubeconfig, a.cfg.RotateCertificates = "", false // They write files.
	a.assemble(ctx)
	static, refused := a.sources.ReadManifests()
	pods := slices.Clone(static)
	for _, err := range refused {
		findings = append(findings, "manifest "+err.Error())
	}
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for sandbox, err := range a.cri.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		exitOn(err)
		running, source := sandbox.Metadata, nodekit.PodSource(sandbox.Annotations[nodekit.SourceAnnotation])
		describes := func(pod *v1.Pod) bool { return pod.Namespace == running.Namespace && pod.Name == running.Name }
		if source != "" && source != nodekit.SourceAPI && !slices.ContainsFunc(static, describes) {
			findings = append(findings, fmt.Sprintf("pod %s/%s: no manifest that the agent reads describes it, so it would be stopped", running.Namespace, running.Name))
		}
	}
	if a.core != nil {
		bound := must(a.core.Pods("").List(ctx, metav1.ListOptions{
			FieldSelector: fmt.Sprintf("spec.nodeName=%s,status.phase!=%s,status.phase!=%s", a.cfg.NodeName, v1.PodSucceeded, v1.PodFailed),
		}))
		for _, pod := range bound.Items {
			if !metav1.HasAnnotation(pod.ObjectMeta, v1.MirrorPodAnnotationKey) {
				pods = append(pods, &pod)
			}
		}
	}
	for _, pod := range pods {
		if err := cmp.Or(a.guard.Check(ctx, pod), a.claims.Check(ctx, pod)); err != nil {
			findings = append(findings, fmt.Sprintf("pod %s/%s: %v", pod.Namespace, pod.Name, err))
		}
	}
	for _, finding := range findings {
		fmt.Println(finding)
	}
	if len(findings) > 0 {
		return errors.New("not all that this node uses is supported")
	}
	fmt.Println("All that this node uses is supported.")
	return nil
}
