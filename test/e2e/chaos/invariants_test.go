//go:build e2e

package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func statuses(pod *v1.Pod) []v1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
}

func finishes(pod *v1.Pod) bool { return pod.Spec.RestartPolicy != v1.RestartPolicyAlways }

// settle waits until every pod is as it should be, and says so. It returns how long that took.
func (w *world) settle() time.Duration {
	start := time.Now()
	lastMatched := map[string]time.Time{}
	for _, pod := range w.live {
		lastMatched[pod.Name] = start
	}
	testbed.Eventually(w, "the pods to settle", func(context.Context) error {
		var unsettled []error
		for _, live := range w.live {
			pod := live.Get(w)
			err := w.matchesRuntime(pod)
			if err == nil {
				w.longestLag = max(w.longestLag, time.Since(lastMatched[pod.Name]))
				lastMatched[pod.Name] = time.Now()
				err = settled(pod)
			}
			if err != nil {
				unsettled = append(unsettled, fmt.Errorf("%s: %w", pod.Name, err))
			}
		}
		return errors.Join(unsettled...)
	})
	for _, pod := range w.deleted {
		pod.WaitGone(w)
	}
	return time.Since(start)
}

func (w *world) matchesRuntime(pod *v1.Pod) error {
	var running, shown []string
	for _, c := range w.node.Runtime.Containers(w, pod.UID) {
		if c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			running = append(running, c.Metadata.Name+" containerd://"+c.Id)
		}
	}
	for _, s := range statuses(pod) {
		if s.State.Running != nil {
			shown = append(shown, s.Name+" "+s.ContainerID)
		}
	}
	if slices.Sort(running); !slices.Equal(running, slices.Sorted(slices.Values(shown))) {
		return fmt.Errorf("the runtime runs %q, but the status shows %q", running, shown)
	}
	return nil
}

func settled(pod *v1.Pod) error {
	limit := pod.Spec.Containers[0].Resources.Limits.Memory()
	switch {
	case finishes(pod) && pod.Status.Phase == v1.PodSucceeded:
		return nil
	case strings.HasPrefix(pod.Name, payment) && pod.Status.Phase == v1.PodFailed:
		return nil // That is the price of a doubt.
	case finishes(pod), !testbed.IsReady(pod):
		return errors.New(testbed.Summary(pod))
	case !testbed.ContainerStatus(pod, "main").Resources.Limits.Memory().Equal(*limit), testbed.Condition(pod, v1.PodResizeInProgress).Type != "":
		return fmt.Errorf("not resized to %s", limit)
	default:
		return nil
	}
}

// checkHistories looks at all that was ever published, and then forgets the pods that have gone.
func (w *world) checkHistories() {
	for _, pod := range slices.Concat(w.live, w.deleted) {
		history := pod.History(w)
		for i := 1; i < len(history); i++ {
			if err := checkStep(history[i-1], history[i]); err != nil {
				w.Errorf("%s: %v, from %q to %q", pod.Name, err, testbed.Summary(history[i-1]), testbed.Summary(history[i]))
			}
		}
		w.checkMarks(history)
	}
	w.deleted = nil
}

func checkStep(before, after *v1.Pod) error {
	if phase := before.Status.Phase; (phase == v1.PodSucceeded || phase == v1.PodFailed) && after.Status.Phase != phase {
		return errors.New("a terminal phase changed")
	}
	lasting := after.DeletionTimestamp == nil && !finishes(after)
	if lasting && testbed.IsReady(before) && !testbed.IsReady(after) {
		return errors.New("Ready flapped")
	}
	for _, old := range statuses(before) {
		switch now := testbed.ContainerStatus(after, old.Name); {
		case now.RestartCount < old.RestartCount:
			return errors.New("a restart count fell")
		case finishes(after) && old.State.Terminated != nil && old.State.Terminated.ExitCode == 0 && now.RestartCount > old.RestartCount:
			return errors.New("a finished container was run again")
		case lasting && old.State.Running != nil && (now.ContainerID != old.ContainerID || now.State.Running == nil):
			return errors.New("a healthy container was stopped")
		}
	}
	return nil
}

// size is what the agent's process holds.
type size struct{ goroutines, descriptors int }

// deleteAll waits until nothing of any pod is left.
func (w *world) deleteAll() size {
	for len(w.live) > 0 {
		w.delete(0)
	}
	w.settle()
	w.checkHistories()
	testbed.Eventually(w, "nothing to be left", func(context.Context) error {
		if left := w.leftovers(); len(left) > 0 {
			return fmt.Errorf("these are: %q", left)
		}
		return nil
	})
	return w.size()
}

func (w *world) leftovers() (left []string) {
	node := w.node
	for _, sandbox := range node.Runtime.Sandboxes(w, "") {
		left = append(left, "the sandbox of "+sandbox.Metadata.Name)
	}
	kubepods := filepath.Dir(node.QOSCgroup(v1.PodQOSGuaranteed).File("memory.stat"))
	// A mount would keep its pod's directory.
	for _, pattern := range []string{node.RootDir + "/pods/*", node.PodLogsDir + "/*", kubepods + "/pod*", kubepods + "/*/pod*"} {
		paths, _ := filepath.Glob(pattern)
		left = append(left, paths...)
	}
	if state, _ := os.ReadFile(filepath.Join(node.RootDir, "cpu_manager_state")); strings.Contains(string(state), `"main"`) {
		left = append(left, string(state))
	}
	for _, name := range w.plugin.prepared.Range {
		left = append(left, fmt.Sprint("the claim of ", name))
	}
	return slices.Concat(left, w.leftoverVolumes(), leftoverDevices())
}

func (w *world) size() size {
	response, err := w.scraper.Get(w.node.URL() + "/metrics")
	check.Must(w.T, err)
	defer response.Body.Close()
	metrics, err := io.ReadAll(response.Body)
	check.Must(w.T, err)
	value := func(name string) int {
		match := regexp.MustCompile(`(?m)^` + name + ` (\d+)$`).FindSubmatch(metrics)
		if match == nil {
			w.Fatalf("/metrics lacks %s", name)
		}
		n, _ := strconv.Atoi(string(match[1]))
		return n
	}
	return size{value("go_goroutines"), value("process_open_fds")}
}

func (w *world) waitBackTo(atRest size) {
	testbed.Eventually(w, "the agent to shrink", func(context.Context) error {
		// The scrape's own goroutines come and go.
		if now := w.size(); now.goroutines > atRest.goroutines+2 || now.descriptors > atRest.descriptors {
			return fmt.Errorf("it holds %+v, and held %+v at rest", now, atRest)
		}
		return nil
	})
}
