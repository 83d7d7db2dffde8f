package status_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstore"
	"github.com/nodekit/nodekit/status"
)

var errDown = errors.New("connection refused")

// rig is a running manager and an API server that has one pod.
type rig struct {
	*status.Manager
	t       *testing.T
	api     *apiServer
	pod     *v1.Pod
	watched int
}

func withRig(t *testing.T, options status.Options, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, api: newAPIServer()}
		r.Manager, r.pod = newManager(r.api, options), r.api.put(newPod(never, "app"))
		defer start(r.Manager)()
		r.watch()
		test(t, r)
	})
}

func start(m *status.Manager) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- m.Run(ctx) }()
	return func() {
		cancel()
		if err := <-done; err != nil {
			panic(err)
		}
	}
}

// watch delivers each version of each pod, until the manager causes no more.
func (r *rig) watch() {
	for synctest.Wait(); r.watched < len(r.api.history()); synctest.Wait() {
		r.Observe(r.api.history()[r.watched])
		if r.watched++; r.watched > 1000 {
			r.t.Fatal("the manager writes without end")
		}
	}
}

func statusOf(pod *v1.Pod, instances ...instance) *v1.PodStatus {
	return status.Compute(status.Input{Pod: pod, State: sandboxed(instances...), Now: time.Now()})
}

func (r *rig) set(instances ...instance) {
	r.SetStatus(r.pod, statusOf(r.pod, instances...))
	synctest.Wait()
}

func (r *rig) edit(edit func(*v1.Pod)) {
	r.api.put(edited(r.api.get("pod"), edit))
	r.watch()
}

func (r *rig) expect(want string, wantPatches int) {
	r.t.Helper()
	got := summary(&r.api.get("pod").Status)
	if patches, _ := r.api.requests(); got != want || patches != wantPatches {
		r.t.Fatalf("the API server has %q after %d writes, want %q after %d", got, patches, want, wantPatches)
	}
}

const (
	nothingWritten = " uninitialized:"
	isRunning      = "Running Ready: app=running"
	hasSucceeded   = "Succeeded: app=exit0"
)

func TestOneWriteForEachChange(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		r.set()
		r.expect("Pending: app=ContainerCreating", 1)
		r.set(running("app", 0))
		time.Sleep(time.Hour)
		r.set(running("app", 0))
		r.watch() // It lags, and first delivers the status before.
		r.expect(isRunning, 2)
		if ready := condition(&r.api.get("pod").Status, v1.PodReady); ready.Reason != "" || ready.Message != "" {
			t.Errorf("Ready keeps the reason or message from when it was False: %v", ready)
		}
	})
}

func TestRestartWritesNothing(t *testing.T) {
	withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
		r.set(running("app", 0))
		time.Sleep(time.Hour)
		restarted := newManager(r.api, status.Options{})
		restarted.Observe(r.api.get("pod"))
		restarted.SetStatus(r.pod, statusOf(r.pod, running("app", 0)))
		defer start(restarted)()
		synctest.Wait()
		r.expect(isRunning, 1)
	})
}

func TestAddressesAreReplaced(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		for _, ips := range [][]v1.PodIP{{{IP: "10.0.0.1"}, {IP: "fd00::1"}}, {{IP: "fd00::1"}, {IP: "10.0.0.1"}}, {{IP: "10.0.0.2"}}, nil} {
			r.SetStatus(r.pod, &v1.PodStatus{PodIPs: ips})
			r.watch()
			if diff := cmp.Diff(ips, r.api.get("pod").Status.PodIPs); diff != "" {
				t.Errorf("pod IPs (-want +got):\n%s", diff)
			}
		}
	})
}

func TestOnlyOwnConditionsAreWritten(t *testing.T) {
	withRig(t, status.Options{ConditionTypes: []v1.PodConditionType{"ours"}}, func(t *testing.T, r *rig) {
		r.edit(func(p *v1.Pod) {
			p.Status.NominatedNodeName = "there"
			p.Status.Conditions = []v1.PodCondition{
				{Type: "theirs", Status: "True"}, {Type: v1.DisruptionTarget, Status: "True", Reason: "EvictionByEvictionAPI"},
				{Type: v1.PodResizePending, Status: "True"},
			}
		})
		r.SetStatus(r.pod, &v1.PodStatus{Conditions: []v1.PodCondition{
			{Type: "theirs", Status: "False"}, {Type: v1.DisruptionTarget, Status: "False"}, {Type: "ours", Status: "True"},
		}})
		r.watch()
		got := &r.api.get("pod").Status
		if len(got.Conditions) != 3 || !isTrue(got, "theirs") || !isTrue(got, v1.DisruptionTarget) || !isTrue(got, "ours") || got.NominatedNodeName != "there" {
			t.Errorf("want others' fields, our condition and no PodResizePending, got %v", got)
		}
		r.edit(func(p *v1.Pod) { p.Status.Conditions = append(p.Status.Conditions, v1.PodCondition{Type: "more"}) })
		r.expect(nothingWritten, 1)
	})
}

// virtual-kubelet#899
func TestOutsideEditsAreRepaired(t *testing.T) {
	withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
		r.set(running("app", 0))
		for repairs := range 2 {
			r.edit(func(p *v1.Pod) {
				p.Status.Reason = "NodeLost"
				for i := range p.Status.Conditions {
					p.Status.Conditions[i].Status = v1.ConditionFalse
				}
			})
			r.expect(isRunning, 2+repairs)
		}
	})
}

func TestDroppedFieldIsNotWrittenAgain(t *testing.T) {
	withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
		r.api.inject(faults{admit: func(p *v1.Pod) { p.Status.ObservedGeneration = 0 }})
		r.set(running("app", 0))
		r.edit(func(p *v1.Pod) { p.Labels = map[string]string{"new": "label"} })
		r.set(running("app", 0))
		r.expect(isRunning, 1)
		r.edit(func(p *v1.Pod) { p.Status.Phase = v1.PodUnknown })
		r.expect(isRunning, 2)
	})
}

func TestTerminalPhaseIsFinalAndUnready(t *testing.T) {
	t.Run("the node's", func(t *testing.T) {
		withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
			r.api.inject(failWith(errDown))
			r.set(exited("app", 0, 0))
			r.set(running("app", 1))
			r.api.inject(faults{})
			time.Sleep(time.Second)
			r.expect("Succeeded: app=running", 2)
		})
	})
	t.Run("another's", func(t *testing.T) {
		withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
			r.set(running("app", 0))
			r.edit(func(p *v1.Pod) { p.Status.Phase, p.Status.Reason = v1.PodFailed, "Collected" })
			time.Sleep(time.Minute)
			r.edit(func(*v1.Pod) {})
			r.expect("Failed/Collected: app=running", 2)
		})
	})
}

// kubernetes#82387
func TestNothingLandsOnAPodOfTheSameName(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		r.api.put(edited(r.pod, func(p *v1.Pod) { p.UID = "successor" }))
		r.set(exited("app", 0, 0))
		time.Sleep(time.Minute)
		r.expect(nothingWritten, 1)
		if r.Status(r.pod.UID) != nil {
			t.Error("the old pod is still in memory")
		}
	})
}

func TestOutages(t *testing.T) {
	for name, fault := range map[string]faults{
		"refused":   failWith(errDown),
		"forbidden": failWith(apierrors.NewForbidden(v1.Resource("pods"), "pod", errDown)),
		"silent":    stallUntil(nil),
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, status.Options{}, func(t *testing.T, r *rig) {
				r.api.inject(fault)
				for i := range int32(600) {
					r.set(running("app", i))
					time.Sleep(time.Second / 2)
				}
				r.api.inject(faults{})
				time.Sleep(8 * time.Second)
				patches, _ := r.api.requests()
				if got := r.api.get("pod").Status.ContainerStatuses; len(got) == 0 || got[0].RestartCount != 599 || patches > 160 {
					t.Errorf("8 s after 300 s of outage and %d writes, the API server has %v", patches, got)
				}
			})
		})
	}
}

func TestDelayOfAWriteIncludesItsRetries(t *testing.T) {
	var delays chan time.Duration
	withRig(t, status.Options{OnWrite: func(delay time.Duration) { delays <- delay }}, func(t *testing.T, r *rig) {
		delays = make(chan time.Duration, 10) // A wait on one from outside the bubble would stop its clock.
		r.api.inject(failWith(errDown))
		r.set(running("app", 0))
		time.Sleep(30 * time.Second)
		r.set(running("app", 1))
		r.api.inject(faults{})
		if delay := <-delays; delay < 30*time.Second || delay > 40*time.Second {
			t.Errorf("after 30 s of outage, the delay is %v", delay)
		}
		r.set(running("app", 2))
		if delay := <-delays; delay != 0 {
			t.Errorf("the next delay is %v", delay)
		}
	})
}

func TestWriteWhoseAnswerIsLost(t *testing.T) {
	withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
		r.set(running("app", 0))
		r.api.inject(faults{after: func() error { return errDown }})
		r.set(running("app", 1))
		r.api.inject(faults{})
		r.set(running("app", 0)) // As far as the manager has heard, the server has this.
		time.Sleep(time.Second)
		r.expect(isRunning, 3)
	})
}

func TestConditionThatALostWriteLeftIsRemoved(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		resizing := statusOf(r.pod, running("app", 0))
		resizing.Conditions = append(resizing.Conditions, v1.PodCondition{Type: v1.PodResizeInProgress, Status: v1.ConditionTrue})
		r.api.inject(faults{after: func() error { return errDown }})
		r.SetStatus(r.pod, resizing)
		synctest.Wait()
		r.api.inject(faults{})
		r.set(running("app", 0))
		time.Sleep(time.Second)
		r.watch()
		if got := &r.api.get("pod").Status; isTrue(got, v1.PodResizeInProgress) {
			t.Errorf("the resize has ended, and the API server has %v", got.Conditions)
		}
		r.expect(isRunning, 3)
	})
}

func TestVolumeThatRecoversIsShownSo(t *testing.T) {
	for name, answer := range map[string]faults{"answered": {}, "answer lost": {after: func() error { return errDown }}} {
		t.Run(name, func(t *testing.T) {
			withRig(t, status.Options{}, func(t *testing.T, r *rig) {
				setIll := func(volumes ...v1.PodVolumeHealth) {
					s := statusOf(r.pod, running("app", 0))
					s.VolumeHealth = volumes
					r.SetStatus(r.pod, s)
					synctest.Wait()
				}
				expectIll := func(want ...v1.PodVolumeHealth) {
					t.Helper()
					if got := r.api.get("pod").Status.VolumeHealth; len(got)+len(want) > 0 && !cmp.Equal(got, want) {
						t.Fatalf("the API server has %v, want %v", got, want)
					}
				}
				logs, data := v1.PodVolumeHealth{Name: "logs"}, v1.PodVolumeHealth{Name: "data"}
				setIll(logs, data)
				setIll(data)
				expectIll(data)
				setIll()
				expectIll()

				r.api.inject(answer)
				setIll(data)
				expectIll(data)
				r.api.inject(faults{})
				setIll()
				time.Sleep(time.Second)
				synctest.Wait()
				expectIll()
			})
		})
	}
}

func TestNoAnswerIsFinal(t *testing.T) {
	pods := schema.GroupResource{Resource: "pods"}
	for name, answer := range map[string]error{
		"a policy":       invalid(field.NewPath("status")),
		"a proxy's 404":  apierrors.NewGenericServerResponse(404, "PATCH", pods, "pod", "no route", 0, true),
		"a proxy's 400":  apierrors.NewGenericServerResponse(400, "PATCH", pods, "pod", "bad request", 0, true),
		"a missing path": apierrors.NewNotFound(pods, ""),
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, status.Options{}, func(t *testing.T, r *rig) {
				r.api.inject(failWith(answer))
				r.set(running("app", 0))
				time.Sleep(time.Hour)
				r.api.inject(faults{})
				time.Sleep(30 * time.Second)
				if got := summary(&r.api.get("pod").Status); got != isRunning {
					t.Errorf("the API server has %q", got)
				}
			})
		})
	}
}

func numberedPod(i int) *v1.Pod {
	return edited(newPod(always, "app"), func(p *v1.Pod) { p.Name, p.UID = fmt.Sprint("pod", i), types.UID(fmt.Sprint("uid", i)) })
}

func TestStalledPodsDelayNoOther(t *testing.T) {
	withRig(t, status.Options{}, func(_ *testing.T, r *rig) {
		r.api.inject(stallUntil(nil))
		for i := range 100 {
			r.SetStatus(r.api.put(numberedPod(i)), &v1.PodStatus{})
		}
		synctest.Wait()
		r.api.inject(faults{})
		r.set(running("app", 0))
		r.expect(isRunning, 101)
	})
}

func TestCrowdBehindARateLimitIsWrittenOnce(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		const pods, perSecond = 500, 50
		limiter := flowcontrol.NewTokenBucketRateLimiter(perSecond, 1)
		r.api.inject(faults{before: func(ctx context.Context, _ string) error { return limiter.Wait(ctx) }})
		for i := range pods {
			r.SetStatus(r.api.put(numberedPod(i)), &v1.PodStatus{Phase: v1.PodRunning})
		}
		time.Sleep((pods/perSecond + 1) * time.Second)
		for i := range pods {
			if pod := r.api.get(numberedPod(i).Name); pod.Status.Phase != v1.PodRunning {
				t.Fatalf("%s has not been written", pod.Name)
			}
		}
		if patches, _ := r.api.requests(); patches != pods {
			t.Errorf("%d pods took %d attempts", pods, patches)
		}
	})
}

func TestFinish(t *testing.T) {
	steps := map[rune]func(*rig){
		's': func(r *rig) { r.set(exited("app", 0, 0)) },
		'f': func(r *rig) { r.Finish(r.pod.UID); synctest.Wait() },
		'd': func(r *rig) { r.edit(func(p *v1.Pod) { p.DeletionTimestamp = new(metav1.Now()) }) },
	}
	for _, order := range []string{"sfd", "sdf", "dsf", "dfs", "fsd", "fds"} {
		t.Run(order, func(t *testing.T) {
			withRig(t, status.Options{}, func(t *testing.T, r *rig) {
				r.set(running("app", 0))
				for _, step := range order {
					if r.api.get("pod") == nil {
						t.Fatalf("the pod was deleted before step %c", step)
					}
					steps[step](r)
				}
				history := r.api.history()
				if last := summary(&history[len(history)-1].Status); r.api.get("pod") != nil || last != hasSucceeded {
					t.Errorf("want the pod gone after %q, got %q and %v", hasSucceeded, last, r.api.get("pod"))
				}
			})
		})
	}
	t.Run("after an outage, once, despite a finalizer", func(t *testing.T) {
		withRig(t, status.Options{}, func(t *testing.T, r *rig) {
			r.edit(func(p *v1.Pod) { p.Finalizers, p.DeletionTimestamp = []string{"job"}, new(metav1.Now()) })
			steps['s'](r)
			r.api.inject(failWith(errDown))
			steps['f'](r)
			r.api.inject(faults{})
			time.Sleep(time.Minute)
			r.edit(func(*v1.Pod) {})
			if _, deletes := r.api.requests(); deletes != 2 {
				t.Errorf("%d deletions, want one that failed and one that didn't", deletes)
			}
		})
	})
	t.Run("although a server that has just started denies that the pod exists", func(t *testing.T) {
		withRig(t, status.Options{}, func(t *testing.T, r *rig) {
			steps['d'](r)
			steps['s'](r)
			r.api.inject(faults{before: func(_ context.Context, name string) error {
				r.api.inject(faults{})
				return apierrors.NewNotFound(v1.Resource("pods"), name)
			}})
			steps['f'](r)
			time.Sleep(time.Minute)
			if _, deletes := r.api.requests(); r.api.get("pod") != nil || deletes != 2 {
				t.Errorf("after %d deletions the pod is %v", deletes, r.api.get("pod"))
			}
		})
	})
	t.Run("once, if someone else was first", func(t *testing.T) {
		withRig(t, status.Options{}, func(t *testing.T, r *rig) {
			steps['d'](r)
			steps['s'](r)
			if err := r.api.Delete(t.Context(), "pod", *metav1.NewDeleteOptions(0)); err != nil {
				t.Fatal(err)
			}
			steps['f'](r)
			time.Sleep(time.Minute)
			if _, deletes := r.api.requests(); deletes != 2 {
				t.Errorf("%d deletions, want the other's and one more", deletes)
			}
		})
	})
	t.Run("spares a pod of the same name", func(t *testing.T) {
		withRig(t, status.Options{}, func(t *testing.T, r *rig) {
			steps['d'](r)
			steps['s'](r)
			r.api.put(edited(r.pod, func(p *v1.Pod) { p.UID = "successor" }))
			steps['f'](r)
			time.Sleep(time.Minute)
			if _, deletes := r.api.requests(); r.api.get("pod") == nil || deletes != 1 {
				t.Errorf("after %d deletions the successor is %v", deletes, r.api.get("pod"))
			}
		})
	})
}

func staticAndMirror(mirrorUID types.UID) (static, mirror *v1.Pod) {
	static = edited(newPod(always, "app"), func(p *v1.Pod) {
		p.Name, p.UID, p.Annotations = "static", "hash", map[string]string{nodekit.SourceAnnotation: "file"}
	})
	return static, edited(static, func(p *v1.Pod) { p.UID, p.Annotations[v1.MirrorPodAnnotationKey] = mirrorUID, "hash" })
}

func TestStaticPodsStatusGoesToEachMirror(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		static, first := staticAndMirror("first")
		_, second := staticAndMirror("second")
		second.Status.Phase, second.DeletionTimestamp = v1.PodFailed, new(metav1.Now())
		r.SetStatus(static, statusOf(static, running("app", 0)))
		for _, mirror := range []*v1.Pod{first, second} {
			r.api.put(mirror)
			r.watch()
			if got := summary(&r.api.get("static").Status); got != isRunning {
				t.Errorf("mirror %s has %q", mirror.UID, got)
			}
		}
		r.Forget(first)
		r.SetStatus(static, &v1.PodStatus{Phase: v1.PodSucceeded})
		r.Finish(static.UID)
		r.watch()
		if mirror := r.api.get("static"); mirror == nil || mirror.Status.Phase != v1.PodSucceeded {
			t.Errorf("want the mirror kept and Succeeded, got %v", mirror)
		}
	})
}

func TestMirrorKeepsItsTimes(t *testing.T) {
	for _, late := range []bool{true, false} {
		withRig(t, status.Options{}, func(t *testing.T, r *rig) {
			static, mirror := staticAndMirror("mirror")
			mirror.Status = *statusOf(static, running("app", 0))
			r.api.put(mirror)
			if !late {
				r.watch()
			}
			for range 2 {
				time.Sleep(time.Hour)
				r.SetStatus(static, statusOf(static, running("app", 0)))
				r.watch()
			}
			r.expect(nothingWritten, 0)
			if diff := cmp.Diff(&mirror.Status, r.Status(static.UID)); diff != "" {
				t.Errorf("the node's status differs from the mirror's:\n%s", diff)
			}

			r.SetStatus(static, statusOf(static, exited("app", 0, 1)))
			r.watch()
			got := &r.api.get("static").Status
			if since := condition(got, v1.PodReady).LastTransitionTime; time.Since(since.Time) != 0 || !got.StartTime.Equal(mirror.Status.StartTime) {
				t.Errorf("after a real transition, Ready dates from %v and the start from %v", since, got.StartTime)
			}
		})
	}
}

func TestSharedStore(t *testing.T) {
	store := podstore.New()
	withRig(t, status.Options{Store: store}, func(t *testing.T, r *rig) {
		r.set(running("app", 0))
		r.expect(nothingWritten, 0)

		store.Put(nodekit.SourceAPI, r.pod)
		r.SetStatus(r.pod, statusOf(r.pod, running("app", 0)))
		snapshot := store.Get(r.pod.UID)
		if got := summary(snapshot.Status); got != isRunning {
			t.Errorf("when Set returns, the store has %q", got)
		}
		r.set(running("app", 0))
		r.expect(isRunning, 1)
		if store.Get(r.pod.UID) != snapshot {
			t.Error("an unchanged status changed the store")
		}

		store.Remove(r.pod.UID)
		r.set(exited("app", 0, 0))
		r.Finish(r.pod.UID)
		store.Forget(r.pod.UID)
		synctest.Wait()
		r.expect(isRunning, 1)
		if n := r.Remembered(); n != 0 {
			t.Errorf("%d entries outlive their pod", n)
		}
	})
}

func TestStandalone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, pod := newManager(nil, status.Options{}), newPod(never, "app")
		defer start(m)()
		m.SetStatus(pod, &v1.PodStatus{Conditions: []v1.PodCondition{{Type: v1.PodReady}}})
		m.Finish(pod.UID)
		synctest.Wait()
		if got := m.Status(pod.UID); got.StartTime == nil || got.Conditions[0].LastTransitionTime.IsZero() {
			t.Errorf("the times were not filled in: %v", got)
		}
	})
}

func TestFlushWaitsForTheLastStatus(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		resume := make(chan struct{})
		r.api.inject(stallUntil(resume))
		r.set(running("app", 0))
		r.set(exited("app", 0, 0))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if r.Flush(ctx) == nil {
			t.Error("Flush returned while the API server was stalled")
		}
		close(resume)
		if err := r.Flush(t.Context()); err != nil {
			t.Error(err)
		}
		r.expect(hasSucceeded, 2)
	})
}

func TestOwnedConditionIsWritten(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		const kind = "example.com/Licensed"
		s := statusOf(r.pod, running("app", 0))
		s.Conditions = append(s.Conditions, v1.PodCondition{Type: kind, Status: v1.ConditionTrue})
		r.OwnCondition(r.pod.UID, kind)
		r.SetStatus(r.pod, s)
		r.watch()
		if !isTrue(&r.api.get("pod").Status, kind) {
			t.Errorf("the API server has %v", r.api.get("pod").Status.Conditions)
		}
	})
}

func TestWriteThatARestoreHasLostIsMadeAgain(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		backup := r.api.get("pod").DeepCopy()
		r.set(running("app", 0))
		r.api.put(backup.DeepCopy())
		r.Observe(backup) // It is older than the write, as the copy of a lagging watch would be.
		synctest.Wait()
		r.expect(nothingWritten, 1)
		time.Sleep(time.Minute)
		r.expect(isRunning, 2)
	})
}
