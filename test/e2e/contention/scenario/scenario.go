//go:build e2e

// Package scenario is the test of --contention that runs both on the host and in the
// guest. Other work may load the machine, so it compares causes with each other and
// with the kernel's own figures, over windows that grow until they are telling.
package scenario

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

// Run starts a node, and takes its pods through every cause of delay in turn.
func Run(t *testing.T, systemd bool) {
	testbed.DiffersFromKubelet(t, "the kubelet has no --contention")
	n := node{Node: testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Systemd: systemd, Flags: []string{"--contention"},
		Config: func(c *kubeletconfig.KubeletConfiguration) {
			c.CPUManagerPolicy, c.KubeReserved = "static", map[string]string{"cpu": "100m"} // CPU 0 stays shared.
			c.SingleProcessOOMKill = new(true)
		},
	})}
	n.client = n.HTTPClient(t, "admin", "system:masters")

	limited, hog, victim := n.create(t, "limited", "0,1", 4, "cpu=200m", ""), n.create(t, "hog", "0", 1, "cpu=600m", ""), n.create(t, "victim", "0", 1, "cpu=100m", "")
	for _, l := range []*workload{limited, hog, victim} {
		l.waitStopped(t)
	}

	limited.setQuota(t, "2000")
	limited.signal(t, unix.SIGCONT)
	limited.measure(t, "a pod that is held by its quota to blame nobody", func(w window) error {
		if w.wait("quota") < 2 || w.preemptions("quota") == 0 {
			return fmt.Errorf("the quota has done too little: %v", w)
		}
		if w.wait("neighbour") != 0 || w.preemptions("neighbour") != 0 || w.topOffender() != "" {
			t.Fatalf("a neighbour is blamed: %v", w)
		}
		return w.agreesWithKernel()
	})

	// The hog has the CPU whenever the limited pod is throttled, and is not the reason.
	// That holds also for a process that is moved while it waits.
	hog.signal(t, unix.SIGCONT)
	limited.measure(t, "the quota to be told from a bystander", func(w window) error {
		limited.move(t)
		if w.wait("quota") < 4 || w.wait("neighbour") > w.wait("quota")/5 {
			return fmt.Errorf("%v", w)
		}
		return w.agreesWithKernel()
	})
	limited.signal(t, unix.SIGSTOP)

	victim.signal(t, unix.SIGCONT)
	shared := victim.measure(t, "the victim to name the hog", func(w window) error {
		if w.wait("neighbour") < 1 || w.preemptions("neighbour") == 0 || w.topOffender() != "hog" {
			return fmt.Errorf("%v", w)
		}
		if w.wait("quota") != 0 || w.wait("self") > w.wait("neighbour")/10 {
			t.Fatalf("the victim is blamed itself: %v", w)
		}
		return w.agreesWithKernel()
	})
	victim.measure(t, "moves between CPUs to lose no delay", func(w window) error {
		victim.move(t)
		if w.wait("quota") != 0 {
			t.Fatalf("a pod without a limit is held by it: %v", w)
		}
		if victim.moves < 6 {
			return fmt.Errorf("it has moved %d times", victim.moves)
		}
		return w.agreesWithKernel()
	})
	victim.signal(t, unix.SIGSTOP)
	hog.signal(t, unix.SIGSTOP)

	pinned := n.create(t, "pinned", "", 1, "", "cpu=1,memory=64Mi")
	pinned.waitStopped(t)
	hog.signal(t, unix.SIGCONT)
	pinned.signal(t, unix.SIGCONT)
	pinned.measure(t, "the delay to fall on an exclusive CPU", func(w window) error {
		if w.ran < 1 || w.wait("neighbour") > w.ran/100 || w.delay()/w.ran > shared.delay()/shared.ran/2 {
			return fmt.Errorf("%v, against %v when shared", w, shared)
		}
		return nil
	})

	exclusive := pinned.cgroup.Read(t, "cpuset.cpus")
	hog.write(t, "cpuset.cpus", exclusive)
	testbed.Eventually(t, "an event that names the hog", func(context.Context) error {
		events := pinned.Events(t)
		if !slices.ContainsFunc(events, func(e v1.Event) bool {
			return e.Reason == "ExclusiveCPUContended" && strings.Contains(e.Message, "("+exclusive+"), which ran pod hog")
		}) {
			return fmt.Errorf("it is not among %d events", len(events))
		}
		return nil
	})

	all := []*workload{limited, hog, victim, pinned}
	for _, l := range all {
		l.signal(t, unix.SIGSTOP)
		l.DeleteWithGrace(t, 1)
	}
	checkKills(t, n, systemd)
	for _, l := range all {
		l.WaitGone(t)
	}
	n.waitForgotten(t)
}

// checkKills has tail, which looks for the end of a line, run out of memory: as a
// child in one container, and as the main process in another.
func checkKills(t *testing.T, n node, systemd bool) {
	child := testbed.Sized(testbed.Shell("child", "tail /dev/zero; "+testbed.IdleScript), "", "memory=32Mi")
	whole := testbed.Sized(testbed.Shell("whole", "sleep 1; exec tail /dev/zero"), "", "memory=32Mi")
	spec := testbed.NewPod("greedy", child, whole)
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	pod := n.CreatePod(t, spec)

	killed := []string{"child", "whole"}
	ended := pod.WaitContainer(t, "whole", "ended", func(s v1.ContainerStatus) bool { return s.State.Terminated != nil })
	// systemd may remove the empty scope before containerd has read why it is empty.
	if end := ended.State.Terminated; systemd && end.ExitCode == 137 && end.Reason == "Error" {
		t.Log("containerd has not noticed the main process's kill")
		killed = killed[:1]
	}
	for _, name := range killed {
		testbed.Eventually(t, "the kill in container "+name, func(ctx context.Context) error {
			got, err := n.scrape(ctx, pod.Name, name)
			if err != nil {
				return err
			}
			if got["oom_kills_total"] != 1 || name == "child" && got["memory_stall_seconds_total some"] == 0 {
				return fmt.Errorf("the metrics are %v", got)
			}
			if !slices.ContainsFunc(pod.Events(t), func(e v1.Event) bool {
				return e.Reason == "ProcessOOMKilled" && e.InvolvedObject.FieldPath == "spec.containers{"+name+"}"
			}) {
				return fmt.Errorf("there is no event")
			}
			return nil
		})
	}
	if status := testbed.ContainerStatus(pod.Get(t), "child"); status.State.Running == nil {
		t.Errorf("the container did not outlive its child: %+v", status.State)
	}
	pod.Delete(t)
	pod.WaitGone(t)
}
