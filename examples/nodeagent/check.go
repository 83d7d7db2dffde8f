package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// check lists what the agent would not support on this node, and changes nothing.
func (a *agent) check(ctx context.Context, findings []string) error {
	a.cfg.BootstrapKubeconfig, a.cfg.RotateCertificates = "", false // They write files.
	a.assemble(ctx)
	if a.core != nil {
		pods := must(a.core.Pods("").List(ctx, metav1.ListOptions{
			FieldSelector: fmt.Sprintf("spec.nodeName=%s,status.phase!=%s,status.phase!=%s", a.cfg.NodeName, v1.PodSucceeded, v1.PodFailed),
		}))
		for _, pod := range pods.Items {
			if err := cmp.Or(a.guard.Check(ctx, &pod), a.claims.Check(ctx, &pod)); err != nil {
				findings = append(findings, fmt.Sprintf("pod %s/%s: %v", pod.Namespace, pod.Name, err))
			}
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
