package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
	if a.core != nil {
		bound := must(a.core.Pods("").List(ctx, metav1.ListOptions{
			FieldSelector: fmt.Sprintf("spec.nodeName=%s,status.phase!=%s,status.phase!=%s", a.cfg.NodeName, v1.PodSucceeded, v1.PodFailed),
		}))
		for _, pod := range bound.Items {
			if !metav1.HasAnnotation(pod.ObjectMeta, v1.MirrorPodAnnotationKey) {
				pods = append(pods, &pod)
			} else if !slices.ContainsFunc(static, func(s *v1.Pod) bool { return s.Namespace == pod.Namespace && s.Name == pod.Name }) {
				findings = append(findings, fmt.Sprintf("pod %s/%s: no manifest that the agent reads describes it, so it would be stopped", pod.Namespace, pod.Name))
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
