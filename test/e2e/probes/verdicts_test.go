//go:build e2e

package probes

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// kubernetes#132793
func TestFirstAttemptComesWhenTheDelayEnds(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet waits for the next tick of the period")
	b, main := newBoard(t), testbed.Idle("main")
	main.StartupProbe = probe(shell("date +%s >>/board/times"), 1)
	main.StartupProbe.InitialDelaySeconds, main.StartupProbe.PeriodSeconds = 5, 300 // The wait gives up sooner.
	pod := testbed.SharedNode(t).CreatePod(t, b.mount(testbed.NewPod("delayed", main)))

	startedAt := pod.WaitContainer(t, "main", "started", started).State.Running.StartedAt.Unix()
	attempt, err := strconv.ParseInt(b.waitWords(t, "times", 1)[0], 10, 64)
	check.Must(t, err)
	if attempt < startedAt+5 {
		t.Errorf("the first attempt came %d s after the start, within the delay", attempt-startedAt)
	}
}

// kubernetes#53530
func TestEveryNewContainerGetsAllItsAttempts(t *testing.T) {
	t.Parallel()
	b, main := newBoard(t), testbed.Idle("main")
	// Each container has a /tmp of its own.
	main.LivenessProbe = probe(shell("echo >>/tmp/tally; wc -l </tmp/tally >>/board/counts; exit 1"), 5)
	pod := testbed.SharedNode(t).CreatePod(t, b.mount(testbed.NewPod("doomed", main)))

	// The attempt at the very start comes on top of the five that may kill.
	if got := strings.Join(b.waitWords(t, "counts", 11), " "); !regexp.MustCompile(`^1 2 3 4 5 (6 )?1 2 3 4 5`).MatchString(got) {
		t.Errorf("the attempts are numbered %s", got)
	}
	waitEvent(t, pod, "main", "Killing", "failed liveness probe")
}

// kubernetes#92464
func TestExecThatOutlastsItsTimeoutFails(t *testing.T) {
	t.Parallel()
	main := testbed.Idle("main")
	main.LivenessProbe = probe(v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sleep", "3600"}}}, 1)
	main.LivenessProbe.TimeoutSeconds = 1
	spec := testbed.NewPod("hung", main)
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	pod := testbed.SharedNode(t).CreatePod(t, spec)

	pod.WaitContainer(t, "main", "stopped", func(s v1.ContainerStatus) bool { return s.State.Terminated != nil })
	waitEvent(t, pod, "main", "Unhealthy", "Liveness probe failed: command timed out")
}

func TestStartupHoldsBackTheOtherProbes(t *testing.T) {
	t.Parallel()
	b, main := newBoard(t, "ready"), testbed.Idle("main")
	main.StartupProbe, main.LivenessProbe, main.ReadinessProbe = flagProbe("up", never), flagProbe("alive", 1), flagProbe("ready", 1)
	pod := testbed.SharedNode(t).CreatePod(t, b.mount(testbed.NewPod("slow", main)))

	if got := b.waitWords(t, "attempts", 3); !slices.Equal(got, []string{"up", "up", "up"}) {
		t.Errorf("before the start, the attempts are %v", got)
	}
	b.raise(t, "alive")
	b.raise(t, "up")
	if status := testbed.ContainerStatus(pod.WaitReady(t), "main"); restarted(status) || !started(status) {
		t.Errorf("the ready container is %+v", status)
	}
}

func TestFailedStartupRestartsWithTheProbesOwnGrace(t *testing.T) {
	t.Parallel()
	b := newBoard(t)
	main := testbed.Shell("main", "exec sleep 3600") // As process 1, it ignores SIGTERM.
	main.StartupProbe = flagProbe("up", 2)
	main.StartupProbe.TerminationGracePeriodSeconds = new(int64(1))
	spec := testbed.NewPod("stuck", main)
	spec.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	pod := testbed.SharedNode(t).CreatePod(t, b.mount(spec))

	status := pod.WaitContainer(t, "main", "restarted", restarted)
	if last := status.LastTerminationState.Terminated; last == nil || last.ExitCode != 137 {
		t.Errorf("the last container ended as %+v, want killed", last)
	}
	waitEvent(t, pod, "main", "Killing", "failed startup probe")
}

// kubernetes#140881
func TestReadinessGoesOnAfterSIGTERM(t *testing.T) {
	t.Parallel()
	b := newBoard(t, "well")
	main := testbed.Shell("main", `trap 'rm /board/well' TERM; touch /board/trapped; until [ -e /board/exit ]; do sleep 0.2; done`)
	main.StartupProbe, main.ReadinessProbe = flagProbe("trapped", never), flagProbe("well", 2)
	pod := testbed.SharedNode(t).CreatePod(t, b.mount(testbed.NewPod("draining", main)))
	pod.WaitReady(t)

	pod.DeleteWithGrace(t, 3600)
	unready := pod.Wait(t, "unready", func(p *v1.Pod) bool { return !testbed.IsReady(p) })
	if status := testbed.ContainerStatus(unready, "main"); !running(status) || status.Ready || b.raised("well") {
		t.Errorf("it turned unready as %s", testbed.Summary(unready))
	}
	b.raise(t, "exit")
	pod.WaitGone(t)
}
