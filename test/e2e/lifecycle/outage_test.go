//go:build e2e

package lifecycle

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestRebootBringsPodsBack(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	spec := testbed.NewPod("server", testbed.Shell("main", "test -s /var/run/secrets/kubernetes.io/serviceaccount/token && "+note("main")+testbed.IdleScript))
	spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", note("init"))}
	serverJournal, server := newJournal(t, spec), node.CreatePod(t, spec)
	spec = withPolicy(v1.RestartPolicyOnFailure, testbed.NewPod("job", testbed.Shell("main", note("job"))))
	jobJournal, job := newJournal(t, spec), node.CreatePod(t, spec)
	server.WaitReady(t)
	job.WaitPhase(t, v1.PodSucceeded)
	serverJournal.want("init main")

	node.Reboot(t)
	node.StartAgent(t)
	server.WaitContainer(t, "main", "running again", runningAfter(1))
	serverJournal.want("init main init main")
	jobJournal.want("job")
}

func TestWhileTheAPIServerIsAway(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	main := testbed.Shell("main", untilSignal("main", ""))
	// The container stays sick, since a failure in its first period kills nothing. Its successor is well.
	isWell := run("mv /j/sick /sick; test ! -e /sick")
	main.LivenessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1, ProbeHandler: v1.ProbeHandler{Exec: isWell.Exec}}
	spec := testbed.NewPod("probed", main)
	j, pod := newJournal(t, spec), node.CreatePod(t, spec)
	pod.WaitReady(t)
	j.want("main")

	cluster.StopAPIServer(t)
	j.touch("sick")
	j.want("main main-stopped main")

	// An agent that can't know whether the pod is still wanted leaves it alone.
	node.StopAgent(t)
	node.StartAgent(t)
	spec = testbed.NewPod("static", testbed.Shell("main", note("static")+testbed.IdleScript))
	staticJournal := newJournal(t, spec)
	node.WriteManifest(t, spec)
	staticJournal.want("static")
	cluster.StartAPIServer(t)
	pod.WaitContainer(t, "main", "shown as restarted", runningAfter(1))
	j.want("main main-stopped main")
}
