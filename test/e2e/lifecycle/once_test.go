//go:build e2e

package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// A payment is a pod that must not do its work twice.
type payment struct {
	*testbed.Pod
	journal journal
}

// startPayments creates three payments, and returns as soon as one has begun to run.
func startPayments(t *testing.T, node *testbed.Node, round int) (payments []payment) {
	t.Helper()
	for i := range 3 {
		spec := withPolicy(v1.RestartPolicyNever, testbed.NewPod(fmt.Sprintf("pay-%d-%d", round, i), testbed.Shell("main", note("main"))))
		spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", note("init"))}
		payments = append(payments, payment{journal: newJournal(t, spec), Pod: node.CreatePod(t, spec)})
	}
	// The bed's own waits poll too slowly to catch the other starts under way.
	for deadline := time.Now().Add(testbed.Patience); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		for _, p := range payments {
			if p.journal.read() != "" {
				return payments
			}
		}
	}
	t.Fatal("no payment began")
	return nil
}

func (j journal) read() string {
	content, _ := os.ReadFile(filepath.Join(j.dir, "log"))
	return strings.Join(strings.Fields(string(content)), " ")
}

func hasEnded(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
}

// upsetStarts runs rounds of payments, with a fault just after the first of each begins.
// It returns how many failed.
func upsetStarts(t *testing.T, node *testbed.Node, rounds int, fault func()) (failed int) {
	t.Helper()
	dice := rand.New(rand.NewPCG(1, 2))
	for round := range rounds {
		payments := startPayments(t, node, round)
		time.Sleep(time.Duration(dice.Int64N(int64(200 * time.Millisecond))))
		fault()
		for _, p := range payments {
			ended, ran := p.Wait(t, "over", hasEnded), p.journal.read()
			if ended.Status.Phase == v1.PodFailed {
				failed++
			} else if ran != "init main" {
				t.Errorf("%s has succeeded, and ran %q", p, ran)
			}
			if !strings.HasPrefix("init main", ran) {
				t.Errorf("%s ran %q, and is %s", p, ran, testbed.Summary(ended))
			}
			p.Delete(t)
		}
	}
	t.Logf("%d of %d pods failed", failed, 3*rounds)
	return failed
}

func TestKilledAgentRunsNoJobTwice(t *testing.T) {
	onOwnNode(t, func(t *testing.T, node *testbed.Node) {
		upsetStarts(t, node, 6, func() {
			node.KillAgent(t)
			node.StartAgent(t)
		})
	})
}

func TestStoppedAgentFailsNoJob(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet exits in the middle of a start")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	failed := upsetStarts(t, node, 5, func() {
		node.StopAgent(t)
		node.StartAgent(t)
	})
	check.Equal(t, "failed pods", failed, 0)
}

func TestFrozenRuntimeRunsNoJobTwice(t *testing.T) {
	t.Parallel()
	const timeout = 3 * time.Second
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.RuntimeRequestTimeout.Duration = timeout
	}})
	upsetStarts(t, node, 4, func() {
		node.Runtime.Freeze(t)
		time.Sleep(timeout + time.Second)
		node.Runtime.Thaw(t)
	})
}

func TestKilledRuntimeRunsNoJobTwice(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet starts a container again if the runtime has lost its start")
	onOwnNode(t, func(t *testing.T, node *testbed.Node) {
		upsetStarts(t, node, 4, func() {
			node.Runtime.Kill(t)
			node.Runtime.Start(t)
		})
	})
}

// kubernetes#122803
func TestInterruptedPostStartIsRunAgain(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet forgets the handler, and the pod turns Ready")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	main := testbed.Idle("main")
	main.Lifecycle = &v1.Lifecycle{PostStart: run(note("handler") + await("go"))}
	spec := testbed.NewPod("warming", main)
	j, pod := newJournal(t, spec), node.CreatePod(t, spec)
	j.want("handler")

	node.KillAgent(t)
	node.StartAgent(t)
	settle(t, node, "new")
	for _, seen := range pod.History(t) {
		if s := testbed.ContainerStatus(seen, "main"); s.Ready || s.Started != nil && *s.Started {
			t.Fatalf("before its handler finished, the pod was %s", testbed.Summary(seen))
		}
	}
	j.want("handler handler")
	j.touch("go")
	pod.WaitReady(t)

	node.KillAgent(t)
	node.StartAgent(t)
	settle(t, node, "newer")
	check.Equal(t, "the journal", j.read(), "handler handler")
}

// killAgentDuringStop kills the agent once a container has had its signal, and starts
// another when the container has exited with 0.
func killAgentDuringStop(t *testing.T, node *testbed.Node, spec *v1.Pod) *testbed.Pod {
	t.Helper()
	spec.Spec.TerminationGracePeriodSeconds = new(int64(600))
	j, pod := newJournal(t, spec), node.CreatePod(t, spec)
	j.want("main signalled")
	node.KillAgent(t)
	j.touch("go")
	testbed.Eventually(t, "the container to exit", func(context.Context) error {
		if node.Runtime.Containers(t, pod.UID)[0].State != runtimeapi.ContainerState_CONTAINER_EXITED {
			return errors.New("it runs")
		}
		return nil
	})
	node.StartAgent(t)
	return pod
}

func TestCauseOfAStopOutlivesTheAgent(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet forgets why it stopped a container, so these jobs succeed")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionMaxPodGracePeriod = 600
	}})
	obliging := testbed.Shell("main", untilSignal("main", note("signalled")+"printf unfinished >/dev/termination-log; "+await("go")))

	sick := obliging
	sick.LivenessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1, ProbeHandler: v1.ProbeHandler{
		Exec: run("test ! -e /j/main -o -e /j/go").Exec,
	}}
	probed := killAgentDuringStop(t, node, withPolicy(v1.RestartPolicyOnFailure, testbed.NewPod("probed", sick)))
	again := probed.Wait(t, "restarted or over", func(pod *v1.Pod) bool { return hasEnded(pod) || runningAfter(1)(testbed.ContainerStatus(pod, "main")) })
	check.Equal(t, "the phase after a probe's kill", again.Status.Phase, v1.PodRunning)

	greedy := testbed.Sized(obliging, "", "ephemeral-storage=1Mi")
	greedy.Command = testbed.Shell("", "head -c 2000000 /dev/zero >/f; "+obliging.Command[2]).Command
	evicted := killAgentDuringStop(t, node, withPolicy(v1.RestartPolicyNever, testbed.NewPod("evicted", greedy))).Wait(t, "over", hasEnded)
	check.Equal(t, "the phase after an eviction", evicted.Status.Phase, v1.PodFailed)
	check.Equal(t, "its reason", evicted.Status.Reason, "Evicted")
	check.Equal(t, "its termination message", testbed.ContainerStatus(evicted, "main").State.Terminated.Message, "unfinished")
}

func TestCrashBackOffOutlivesTheAgent(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet starts every back-off afresh")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	pod := node.CreatePod(t, testbed.NewPod("crashing", testbed.Shell("main", "exit 1")))
	exitOf := func(restarts int32) *v1.ContainerStateTerminated {
		return pod.WaitContainer(t, "main", "backing off", func(s v1.ContainerStatus) bool {
			return s.RestartCount >= restarts && s.State.Waiting != nil && s.State.Waiting.Reason == "CrashLoopBackOff"
		}).LastTerminationState.Terminated
	}
	before := exitOf(2)
	node.KillAgent(t)
	node.StartAgent(t)
	// Timestamps are cut to seconds.
	if waited := exitOf(3).StartedAt.Sub(before.FinishedAt.Time); waited < 19*time.Second {
		t.Errorf("the container started again after %v, want 20s", waited)
	}
}
