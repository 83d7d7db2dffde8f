package sim

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// violate records what must never happen.
func (w *world) violate(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	w.note("VIOLATION %v", err)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.violations = append(w.violations, err)
}

// checkSafety returns the first few violations, since one tends to bring others.
func (w *world) checkSafety() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return errors.Join(w.violations[:min(len(w.violations), 5)]...)
}

// runningContainers returns IDs by pod.
func (w *world) runningContainers() map[string][]string {
	running := map[string][]string{}
	for _, c := range w.cri.Containers() {
		if c.Status.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			pod := c.Config.Labels["io.kubernetes.pod.name"]
			running[pod] = append(running[pod], c.Status.Id)
		}
	}
	return running
}

// checkAgreement returns each way in which the runtime, the disk or the API differs from the specs.
func (w *world) checkAgreement() error {
	running := w.runningContainers()
	errs := []error{w.checkNode(), w.driver.checkVolumes()}
	var names []string
	for _, pod := range w.apiPods() {
		names = append(names, pod.Name)
		if err := w.checkPod(pod, running[pod.Name]); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", pod.Name, err))
		}
	}
	for _, left := range w.traces() {
		if !slices.Contains(names, left.pod) {
			errs = append(errs, fmt.Errorf("%s is left of %s", left.what, left.pod))
		}
	}
	return errors.Join(errs...)
}

func (w *world) checkNode() error {
	isReady := func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue }
	if !slices.ContainsFunc(w.node().Status.Conditions, isReady) {
		return errors.New("the Node is not Ready")
	}
	leases, _ := w.api.list("leases", "")
	if len(leases) == 0 || time.Since(leases[0].(*coordinationv1.Lease).Spec.RenewTime.Time) > 40*time.Second {
		return errors.New("the lease has run out")
	}
	return nil
}

func (w *world) checkPod(pod *v1.Pod, running []string) error {
	workload, status := w.workload(pod.Name), &pod.Status
	w.mu.Lock()
	runs, disturbed := workload.runs["main"], workload.disturbed
	w.mu.Unlock()
	switch {
	case pod.DeletionTimestamp != nil:
		return errors.New("its deletion does not end")
	case hasEnded(pod) && len(running) > 0:
		return errors.New("it has ended, and still runs")
	case hasEnded(pod) && disturbed: // A restore has taken its deletion back.
		return nil
	case status.Phase == v1.PodFailed && workload.kind == payment: // That is the price of a doubt.
		return nil
	case len(running) == 0 && w.driver.waitsItsTurn(pod.Name):
		return nil
	case workload.kind == job, workload.kind == payment:
		if status.Phase != v1.PodSucceeded || runs == 0 {
			return fmt.Errorf("it is %s after %d runs", status.Phase, runs)
		}
		return nil
	}
	if len(running) != 1 || !isReady(status) || !strings.HasSuffix(status.ContainerStatuses[0].ContainerID, running[0]) {
		return fmt.Errorf("it runs %q, and is %s with %v", running, status.Phase, status.ContainerStatuses)
	}
	if workload.kind == server {
		return w.checkFiles(pod)
	}
	return nil
}

func (w *world) checkFiles(pod *v1.Pod) error {
	read := func(name string) string {
		content, _ := os.ReadFile(filepath.Join(w.config.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~projected/files", name))
		return string(content)
	}
	if expires, _ := time.Parse(time.RFC3339, strings.TrimPrefix(read("token"), confidential)); expires.Before(w.api.now()) {
		return fmt.Errorf("its token expired at %v", expires)
	}
	settings, _ := w.api.list("configmaps", "")
	if got, want := read("changed"), settings[0].(*v1.ConfigMap).Data["changed"]; got != want {
		return fmt.Errorf("its settings are %q, want %q", got, want)
	}
	return nil
}

// A trace is something that the node holds for a pod. A pod's UID is its name.
type trace struct{ what, pod string }

func (w *world) traces() (traces []trace) {
	for _, sandbox := range w.cri.Sandboxes() {
		traces = append(traces, trace{"a sandbox", sandbox.Config.Metadata.Name})
	}
	for _, dir := range []string{w.config.RootDir + "/pods", w.config.RootDir + "/nodekit/pods", w.config.RootDir + "/nodekit/offline", w.config.PodLogsDir} {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			name := entry.Name()
			traces = append(traces, trace{filepath.Join(dir, name), strings.TrimSuffix(name[strings.LastIndex(name, "_")+1:], ".json")})
		}
	}
	return traces
}
