//go:build e2e

package lifecycle

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestGracePeriodCanShrink(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		spec := testbed.NewPod("stubborn", testbed.Shell("main", "trap '"+note("signalled")+"' TERM; "+note("up")+"while :; do sleep 3600 & wait; done"))
		j := newJournal(t, spec)
		pod := node.CreatePod(t, spec)
		pod.WaitReady(t)
		j.want("up")
		pod.DeleteWithGrace(t, 3600)
		j.want("up signalled")
		testbed.DiffersFromKubelet(t, "the kubelet waits out the first grace period")
		pod.DeleteWithGrace(t, 1)
		if end := testbed.ContainerStatus(pod.WaitGone(t), "main").State.Terminated; end == nil || end.ExitCode != 137 {
			t.Errorf("it ended with %v", end)
		}
	})
}

func TestHTTPAndSleepHandlers(t *testing.T) {
	t.Parallel()
	listener, paths := testbed.Listen(t), make(chan string, 10)
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { paths <- r.URL.Path }))
	}()
	address := listener.Addr().(*net.TCPAddr)
	get := func(path string) *v1.LifecycleHandler {
		return &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Host: address.IP.String(), Port: intstr.FromInt(address.Port), Path: path}}
	}
	caller, sleeper := testbed.Idle("caller"), testbed.Idle("sleeper")
	caller.Lifecycle = &v1.Lifecycle{PostStart: get("/hello"), PreStop: get("/goodbye")}
	sleeper.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 3}}}
	spec := testbed.NewPod("handlers", caller, sleeper)
	spec.Spec.TerminationGracePeriodSeconds = new(int64(100))
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Delete(t)
	last := pod.WaitGone(t)
	if len(paths) != 2 || <-paths != "/hello" || <-paths != "/goodbye" {
		t.Error("the handlers were not called once each, in order")
	}
	var asked *v1.Pod
	for _, version := range pod.History(t) {
		if asked == nil && version.DeletionTimestamp != nil {
			asked = version
		}
	}
	if slept := testbed.ContainerStatus(last, "sleeper").State.Terminated.FinishedAt.Unix() - (asked.DeletionTimestamp.Unix() - 100); slept < 3 {
		t.Errorf("the container stopped %d s after the deletion", slept)
	}
}

func TestActiveDeadline(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	pod := node.CreatePod(t, testbed.NewPod("late", testbed.Idle("main")))
	pod.WaitReady(t)
	pod.Update(t, func(pod *v1.Pod) { pod.Spec.ActiveDeadlineSeconds = new(int64(1)) })
	if got := pod.WaitPhase(t, v1.PodFailed).Status.Reason; got != "DeadlineExceeded" {
		t.Errorf("the reason is %q", got)
	}
	waitNothingRuns(t, node, pod)
}

func waitNothingIsLeft(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	testbed.Eventually(t, "all of "+pod.Name+" to go", func(context.Context) error {
		logs, _ := filepath.Glob(filepath.Join(node.PodLogsDir, "*"+string(pod.UID)))
		dirs, _ := filepath.Glob(filepath.Join(node.RootDir, "pods", string(pod.UID)))
		if sandboxes := node.Runtime.Sandboxes(t, pod.UID); len(sandboxes)+len(logs)+len(dirs) > 0 {
			return fmt.Errorf("%d sandboxes, %q and %q are left", len(sandboxes), logs, dirs)
		}
		return nil
	})
}

func TestDeletionLeavesNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		graceful, forced := node.CreatePod(t, testbed.NewPod("graceful", testbed.Idle("main"))), node.CreatePod(t, testbed.NewPod("forced", testbed.Idle("main")))
		early := node.CreatePod(t, testbed.NewPod("early", testbed.Idle("main")))
		early.Delete(t)
		graceful.WaitReady(t)
		forced.WaitReady(t)
		graceful.Delete(t)
		forced.DeleteWithGrace(t, 0)
		for _, pod := range []*testbed.Pod{graceful, forced, early} {
			pod.WaitGone(t)
			waitNothingIsLeft(t, node, pod)
		}
	})
}
