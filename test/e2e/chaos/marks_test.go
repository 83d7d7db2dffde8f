//go:build e2e

package chaos

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

// leaveMarks has each run of each container begin by adding a byte to a file of its own.
// Statuses are the agent's word, and these are the workload's.
func (w *world) leaveMarks(pod *v1.Pod) {
	testbed.MountHostDir(pod, "journal", w.journal)
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for _, c := range containers {
			script := &c.Command[len(c.Command)-1]
			*script = fmt.Sprintf("echo >>/journal/%s.%s; %s", pod.Name, c.Name, *script)
		}
	}
}

func (w *world) runs(pod, container string) int {
	marks, _ := os.ReadFile(filepath.Join(w.journal, pod+"."+container))
	return len(marks)
}

// awaitFirstMark returns within milliseconds of the start of a payment's init container.
func (w *world) awaitFirstMark(pod *testbed.Pod) {
	for deadline := time.Now().Add(testbed.Patience); w.runs(pod.Name, "init") == 0; time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.Fatalf("%s never began", pod)
		}
	}
}

// checkMarks holds what has run to the last status of a pod that has settled.
func (w *world) checkMarks(history []*v1.Pod) {
	pod := history[len(history)-1]
	for _, status := range statuses(pod) {
		runs := w.runs(pod.Name, status.Name)
		name := pod.Name + "." + status.Name
		before, hadSettled := w.settledRuns[name]
		w.settledRuns[name] = runs
		switch {
		case pod.Spec.RestartPolicy == v1.RestartPolicyNever && runs > 1:
			w.Errorf("%s of %s ran %d times", status.Name, pod.Name, runs)
		case hadSettled && runs != before:
			w.Errorf("%s of %s was healthy or done, and ran again", status.Name, pod.Name)
		case runs == 0 && pod.DeletionTimestamp == nil && pod.Status.Phase == v1.PodSucceeded:
			w.Errorf("%s has succeeded, but %s never ran", pod.Name, status.Name)
		}
	}
}
