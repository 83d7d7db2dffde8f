package main

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/test/testbed"
)

// idlePod exits on SIGTERM.
func idlePod(i int) *v1.Pod { return testbed.NewPod(fmt.Sprint("idle-", i), testbed.Idle("main")) }

func jobPod(i int) *v1.Pod {
	pod := testbed.NewPod(fmt.Sprint("job-", i), testbed.Shell("main", "true"))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.InitContainers = []v1.Container{testbed.Shell("one", "true"), testbed.Shell("two", "true"), testbed.Shell("three", "true")}
	return pod
}

// probedPod has HTTP readiness and liveness probes, each every ten seconds.
func probedPod(i int) *v1.Pod {
	server := testbed.WebServer("main")
	probe := &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("http")}}}
	server.ReadinessProbe, server.LivenessProbe = probe, probe
	return testbed.NewPod(fmt.Sprint("probed-", i), server)
}
