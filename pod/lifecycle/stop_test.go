package lifecycle_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
)

func TestTerminationOrder(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["b"], r.programs["s2"] = program{stopDelay: 5 * second}, program{stopDelay: second}
		r.start()
		pod := r.create(withInit(
			newPod("p", always, container("a", preStop(&v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 2}})), container("b")),
			container("s1", sidecar, preStop(command("sleep", "1s"))), container("s2", sidecar)))
		r.takeTimeline()
		r.delete(pod, 30)
		r.advance(3 * second)
		// kubernetes#106896: an exit is published while the others linger.
		r.wantStatus(pod, "Running s1=ready s2=ready a=exit0 b=ready")
		r.advance(time.Minute)
		r.wantTimeline(
			"0s exec sleep 1s", "0s signal b, grace 30s", "2s signal a, grace 28s", "2s exit a 0", "5s exit b 0",
			"5s signal s2, grace 25s", "6s exit s2 0", "6s signal s1, grace 24s", "6s exit s1 0", "6s unsandbox p")
		r.wantStatus(pod, "Succeeded s1=exit0 s2=exit0 a=exit0 b=exit0")
		r.wantEvent("p spec.containers{a} Killing: Stopping container a")
		r.wantGone(pod)
	})
}

func TestSpentGracePeriodEndsAllWaiting(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"], r.programs["s"] = program{stopDelay: time.Hour}, program{stopDelay: time.Hour}
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a", preStop(command("sleep", "1h")))), container("s", sidecar)))
		r.takeTimeline()
		r.delete(pod, 10)
		r.advance(time.Minute)
		r.wantTimeline("0s exec sleep 1h", "10s signal a, grace 2s", "10s signal s, grace 2s", "12s exit a 137", "12s exit s 137", "12s unsandbox p")
		r.wantStatus(pod, "Failed s=exit137 a=exit137")
		r.wantGone(pod)
	})
}

func TestGracePeriodOnlyShrinks(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		r.start()
		pod := r.create(newPod("p", always, container("a", preStop(command("sleep", "1s")))))
		r.takeTimeline()
		r.delete(pod, 300)
		r.advance(10 * second)
		r.delete(pod, 5)
		r.advance(second)
		r.delete(pod, 600)
		r.advance(time.Minute)
		r.wantOrder("0s exec sleep 1s", "1s signal a, grace 4m59s", "10s signal a, grace 5s", "15s exit a 137", "15s unsandbox p")
	})
}

func TestPreStopEndsWithItsContainer(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a", preStop(command("sleep", "1h")))))
		r.delete(pod, 300)
		r.crash(pod, "a", 0)
		r.advance(0)
		r.wantGone(pod)
	})
}

func TestFailedPreStopDoesNotDelayTheStop(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.setUnwell("hook", true)
		r.start()
		pod := r.create(newPod("p", always, container("a", preStop(command("check", "hook")))))
		r.delete(pod, 30)
		r.wantGone(pod)
		r.wantEvent("p spec.containers{a} FailedPreStopHook: PreStopHook failed")
	})
}

func TestDeletionInterruptsPostStart(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a", postStart(command("sleep", "1h"))), container("b")))
		r.takeTimeline()
		r.delete(pod, 30)
		r.wantOrder("0s signal a, grace 30s", "0s exit a 0", "0s unsandbox p")
		r.wantGone(pod)
	})
}

func TestFinishedJobStopsItsSidecarsAndKeepsItsLogs(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"], r.programs["s"] = program{runFor: second}, program{stopDelay: time.Hour}
		r.start()
		pod := r.create(withInit(newPod("p", never, container("a")), container("s", sidecar)))
		r.advance(10 * second)
		r.wantStatus(pod, "Running s=ready a=exit0")
		r.advance(time.Hour)
		r.wantStatus(pod, "Succeeded s=exit137 a=exit0")
		if kept := len(r.pods[pod.UID].containers); kept != 2 {
			t.Errorf("%d containers are kept, want 2", kept)
		}
		r.delete(pod, 0)
		r.wantGone(pod)
	})
}

func TestActiveDeadline(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := newPod("p", always, container("a"))
		pod.Spec.ActiveDeadlineSeconds = new(int64(20))
		r.create(pod)
		r.advance(5 * second)
		r.start() // It counts from the start time, across restarts of the agent.
		r.advance(time.Minute)
		r.wantOrder("0s sandbox p", "0s start a", "20s signal a, grace 30s", "20s exit a 0", "20s unsandbox p")
		r.wantStatus(pod, "Failed/DeadlineExceeded a=exit0")
		r.wantEvent("p  DeadlineExceeded: Pod was active on the node longer than the specified deadline")
	})
}

func TestEndPodWaitsForCleanUp(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		began := time.Now()
		err := r.control.EndPod(t.Context(), pod.UID, nodekit.Termination{Reason: "Evicted", Message: "no room", Grace: 5 * second, Disruption: true})
		if took := time.Since(began); err != nil || took != 5*second {
			t.Errorf("EndPod returned %v after %v", err, took)
		}
		r.wantStatus(pod, "Failed/Evicted a=exit137")
	})
}

func TestEndPodFailsIfThePodMayStillRun(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		wantStopped := func(when string) {
			t.Helper()
			if err := r.control.EndPod(t.Context(), pod.UID, eviction); !errors.Is(err, lifecycle.ErrStopped) {
				t.Errorf("%s, EndPod returned %v", when, err)
			}
		}
		time.AfterFunc(second, r.stop)
		wantStopped("as the manager stops")
		r.advance(second)
		wantStopped("after it has stopped")
		r.startUnsynced()
		r.store.Put(nodekit.SourceAPI, pod)
		wantStopped("before the next has adopted the pod")
		if err := r.control.EndPod(t.Context(), "unknown", eviction); err != nil {
			t.Errorf("for an unknown pod, EndPod returned %v", err)
		}
	})
}

// kubernetes#116481
func TestHooksLookAfterAPodInItsGracePeriod(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, name: "h"}}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.delete(pod, 600)
		r.takeTimeline()
		r.edit(pod, func(pod *v1.Pod) { pod.Labels = map[string]string{"k": "v"} })
		r.wantTimeline("0s h: update map[k:v]")
		r.start()
		r.wantTimeline("0s h: restore p", "0s h: prepare p", "0s signal a, grace 10m0s")
	})
}

func TestTerminalPhaseFromOutsideStopsThePod(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.edit(pod, func(pod *v1.Pod) { pod.Status.Phase = v1.PodFailed })
		r.wantStatus(pod, "Failed a=exit0")
	})
}

// This one has a real socket, so it runs on the real clock.
func TestHTTPHandlersAcceptAnyAnswer(t *testing.T) {
	requests := make(chan string, 2)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		requests <- request.URL.Path
		w.WriteHeader(http.StatusInternalServerError)
	}))
	defer server.Close()
	get := func(path string) *v1.LifecycleHandler {
		address := server.Listener.Addr().(*net.TCPAddr)
		return &v1.LifecycleHandler{HTTPGet: &v1.HTTPGetAction{Host: address.IP.String(), Port: intstr.FromInt(address.Port), Path: path}}
	}
	pods := store.New()
	ready, gone := make(chan struct{}, 1), make(chan struct{})
	defer pods.Subscribe(func(_, current *nodekit.PodSnapshot) {
		if current == nil {
			close(gone)
		} else if current.Status != nil && !current.Removed && summary(current.Status) == "Running a=ready" {
			ready <- struct{}{}
		}
	})()
	statuses, _ := status.New(nil, status.Options{Store: pods})
	manager, err := lifecycle.New(pods, newSim(), statuses, lifecycle.Options{})
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = manager.Run(t.Context()) }()

	pods.Put(nodekit.SourceFile, newPod("p", never, container("a", postStart(get("/up")), preStop(get("/down")))))
	<-ready
	pods.Remove("p")
	<-gone
	if first, last := <-requests, <-requests; first != "/up" || last != "/down" {
		t.Errorf("the server got %s and %s", first, last)
	}
}

func TestDeadlineGoesByWhenThePodFinished(t *testing.T) {
	for runFor, want := range map[time.Duration]string{19 * second: "Succeeded a=exit0", 21 * second: "Failed/DeadlineExceeded a=exit0"} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.programs["a"] = program{runFor: runFor}
			r.start()
			pod := newPod("p", never, container("a"))
			pod.Spec.ActiveDeadlineSeconds = new(int64(20))
			r.create(pod)
			r.stop()
			r.advance(time.Minute)
			r.start()
			r.advance(second)
			r.wantStatus(pod, want)
		})
	}
}

func TestLateEndPodDoesNotFailAFinishedPod(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{runFor: second}
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			if strings.HasPrefix(step, "release") {
				return pause(ctx, time.Minute)
			}
			return nil
		}}}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.advance(5 * second)
		if err := r.control.EndPod(t.Context(), pod.UID, nodekit.Termination{Reason: "Evicted"}); err != nil {
			t.Fatal(err)
		}
		r.wantStatus(pod, "Succeeded a=exit0")
	})
}
