//go:build e2e

// Package status tests what the API server is told about pods: phases, conditions, and the rules
// for writing them.
package status

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// cues is a directory by which a test tells containers to go on, with no help from the agent.
type cues string

// addCues mounts a new directory of cues at /cues in each of the pod's containers.
func addCues(t *testing.T, pod *v1.Pod) cues {
	dir := testbed.HostDir(t)
	testbed.MountHostDir(pod, "cues", dir)
	return cues(dir)
}

func (c cues) give(t *testing.T, name string) {
	t.Helper()
	check.Must(t, os.WriteFile(filepath.Join(string(c), name), nil, 0o644))
}

// await is a script that waits for a cue.
func await(name string) string {
	return fmt.Sprintf("until [ -e /cues/%s ]; do sleep 0.1; done; ", name)
}

// conditions gives each condition as "status" or "status reason".
func conditions(pod *v1.Pod) map[v1.PodConditionType]string {
	all := map[v1.PodConditionType]string{}
	for _, c := range pod.Status.Conditions {
		if all[c.Type] = string(c.Status); c.Reason != "" {
			all[c.Type] += " " + c.Reason
		}
	}
	return all
}

// setCondition writes a condition as another controller would.
func setCondition(t *testing.T, pod *testbed.Pod, condition v1.PodCondition) {
	t.Helper()
	pod.Update(t, func(p *v1.Pod) {
		others := slices.DeleteFunc(p.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == condition.Type })
		p.Status.Conditions = append(others, condition)
	}, "status")
}

func isRunning(s v1.ContainerStatus) bool { return s.State.Running != nil }

func hasEnded(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
}

// checkHistory holds every version of a pod to the rules that know no exception.
func checkHistory(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	history := pod.History(t)
	for i, now := range history[1:] {
		before := history[i]
		fail := func(what string) {
			t.Helper()
			t.Errorf("%s, from %q to %q", what, testbed.Summary(before), testbed.Summary(now))
		}
		if hasEnded(before) && now.Status.Phase != before.Status.Phase {
			fail("a terminal phase changed")
		}
		if before.Status.StartTime != nil && !before.Status.StartTime.Equal(now.Status.StartTime) {
			fail("the start time moved")
		}
		containers := slices.Concat(now.Status.InitContainerStatuses, now.Status.ContainerStatuses)
		if hasEnded(now) && (testbed.IsReady(now) || slices.ContainsFunc(containers, isRunning)) {
			fail("an ended pod is ready or running")
		}
		for _, c := range containers {
			if c.RestartCount < testbed.ContainerStatus(before, c.Name).RestartCount {
				fail("the restart count of " + c.Name + " fell")
			}
		}
		for _, c := range now.Status.Conditions {
			if old := testbed.Condition(before, c.Type); old.Status == c.Status && !old.LastTransitionTime.Equal(&c.LastTransitionTime) {
				fail(string(c.Type) + " has a new transition time but made no transition")
			}
		}
	}
}
