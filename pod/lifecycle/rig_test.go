package lifecycle_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/prober"
)

const second = time.Second

// rig is an agent on a simulated runtime, inside a synctest bubble. It also plays
// the API server: it keeps each pod with its last status across agent restarts.
type rig struct {
	*sim
	t       *testing.T
	options lifecycle.Options
	store   *store.Store
	control *lifecycle.Control
	manager *lifecycle.Manager
	stop    func()

	apiMu    sync.Mutex
	api      map[types.UID]*v1.Pod
	statuses map[types.UID][]*v1.PodStatus
	finished map[types.UID]bool
	events   []string
	// apiAway keeps statuses from reaching the pods that the next agent will find.
	apiAway bool
}

// withRig runs a test in a bubble. The test configures the rig and calls start.
func withRig(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{
			sim: newSim(), t: t, stop: func() {},
			api: map[types.UID]*v1.Pod{}, statuses: map[types.UID][]*v1.PodStatus{}, finished: map[types.UID]bool{},
		}
		r.options.RootDir = t.TempDir()
		defer func() {
			r.stop()
			r.locked(func() {
				for _, breach := range r.breaches {
					t.Error(breach)
				}
				if t.Failed() {
					t.Logf("the rest of the timeline:\n%s", strings.Join(r.timeline, "\n"))
				}
			})
		}()
		test(t, r)
	})
}

// start starts an agent, in place of any that runs, with every source synced.
func (r *rig) start() {
	r.startUnsynced()
	r.syncAPI()
	r.store.MarkSynced(nodekit.SourceFile)
	synctest.Wait()
}

func (r *rig) startUnsynced() {
	r.stop()
	r.store, r.control = store.New(nodekit.SourceAPI, nodekit.SourceFile), new(lifecycle.Control)
	probes, err := prober.New(prober.Options{Execer: r.sim, OnChange: r.control.Wake})
	if err != nil {
		r.t.Fatal(err)
	}
	options := r.options
	options.Control, options.Prober, options.Recorder = r.control, probes, r
	manager, err := lifecycle.New(r.store, r.sim, r, options)
	if err != nil {
		r.t.Fatal(err)
	}
	r.manager = manager
	ctx, cancel := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	for _, run := range []func(context.Context) error{probes.Run, manager.Run} {
		running.Go(func() {
			if err := run(ctx); err != nil {
				r.t.Error(err)
			}
		})
	}
	r.stop = func() { cancel(); running.Wait() }
}

// kill stops the agent, and takes back whatever it writes to its disk as it stops.
func (r *rig) kill() {
	synctest.Wait()
	before := r.t.TempDir()
	if err := os.CopyFS(before, os.DirFS(r.options.RootDir)); err != nil {
		r.t.Fatal(err)
	}
	r.stop()
	r.options.RootDir = before
}

func (r *rig) setAPIAway(away bool) {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	r.apiAway = away
}

func (r *rig) syncAPI() {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	for _, pod := range r.api {
		r.store.Put(nodekit.SourceAPI, pod)
	}
	r.store.MarkSynced(nodekit.SourceAPI)
}

func (r *rig) SetStatus(pod *v1.Pod, status *v1.PodStatus) {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	r.statuses[pod.UID] = append(r.statuses[pod.UID], status)
	if current := r.api[pod.UID]; current != nil && !r.apiAway {
		updated := *current
		updated.Status = *status
		r.api[pod.UID] = &updated
		r.store.Put(nodekit.SourceAPI, &updated)
	}
}

func (r *rig) Finish(uid types.UID) {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	r.finished[uid] = true
	r.completeDeletion(uid)
}

func (r *rig) completeDeletion(uid types.UID) {
	if pod := r.api[uid]; pod != nil && pod.DeletionTimestamp != nil && r.finished[uid] {
		delete(r.api, uid)
		r.store.Remove(uid)
	}
}

func (r *rig) Event(object runtime.Object, _, reason, message string) {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	ref := object.(*v1.ObjectReference)
	r.events = append(r.events, fmt.Sprintf("%s %s %s: %s", ref.UID, ref.FieldPath, reason, message))
}

func (r *rig) create(pod *v1.Pod) *v1.Pod {
	r.apiMu.Lock()
	r.api[pod.UID] = pod
	r.store.Put(nodekit.SourceAPI, pod)
	r.apiMu.Unlock()
	synctest.Wait()
	return pod
}

func (r *rig) edit(pod *v1.Pod, change func(*v1.Pod)) {
	r.apiMu.Lock()
	if current := r.api[pod.UID]; current != nil {
		edited := current.DeepCopy()
		change(edited)
		edited.Generation++
		r.api[pod.UID] = edited
		r.store.Put(nodekit.SourceAPI, edited)
		r.completeDeletion(pod.UID)
	}
	r.apiMu.Unlock()
	synctest.Wait()
}

func (r *rig) delete(pod *v1.Pod, graceSeconds int64) {
	r.edit(pod, func(pod *v1.Pod) {
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), &graceSeconds
	})
}

func (r *rig) advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) history(pod *v1.Pod) []*v1.PodStatus {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	return slices.Clone(r.statuses[pod.UID])
}

func (r *rig) status(pod *v1.Pod) *v1.PodStatus {
	r.t.Helper()
	history := r.history(pod)
	if len(history) == 0 {
		r.t.Fatalf("pod %s has no status", pod.UID)
	}
	return history[len(history)-1]
}

// wantTimeline checks what has happened since the last check, and restarts the
// clock. Things that happen at one instant may come in any order.
func (r *rig) wantTimeline(want ...string) {
	r.t.Helper()
	if diff := cmp.Diff(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(r.takeTimeline()))); diff != "" {
		r.t.Fatalf("timeline (-want +got):\n%s", diff)
	}
}

// wantOrder is wantTimeline for things that must happen in this very order.
func (r *rig) wantOrder(want ...string) {
	r.t.Helper()
	if diff := cmp.Diff(want, r.takeTimeline()); diff != "" {
		r.t.Fatalf("timeline (-want +got):\n%s", diff)
	}
}

func (r *rig) takeTimeline() (timeline []string) {
	synctest.Wait()
	r.locked(func() { timeline, r.timeline, r.born = r.timeline, nil, time.Now() })
	return timeline
}

// wantStatus checks the pod's status, as summary gives it.
func (r *rig) wantStatus(pod *v1.Pod, want string) {
	r.t.Helper()
	if got := summary(r.status(pod)); got != want {
		r.t.Fatalf("status is %q, want %q", got, want)
	}
}

func (r *rig) wantEvent(want string) {
	r.t.Helper()
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	if !slices.Contains(r.events, want) {
		r.t.Fatalf("no event %q among:\n%s", want, strings.Join(r.events, "\n"))
	}
}

func (r *rig) wantGone(pod *v1.Pod) {
	r.t.Helper()
	var left *simPod
	r.locked(func() { left = r.pods[pod.UID] })
	if snapshot := r.store.Get(pod.UID); left != nil || snapshot != nil {
		r.t.Fatalf("pod %s is left: in the runtime %+v, in the store %v", pod.UID, left, snapshot != nil)
	}
	if files := r.checkpointFiles(); slices.ContainsFunc(files, func(path string) bool { return strings.Contains(filepath.Base(path), string(pod.UID)+".json") }) {
		r.t.Fatalf("pod %s has left a checkpoint: %s", pod.UID, files)
	}
}

func (r *rig) checkpointFiles() []string {
	files, err := filepath.Glob(filepath.Join(r.options.RootDir, "nodekit", "pods", "*"))
	if err != nil {
		r.t.Fatal(err)
	}
	return files
}

func containerStatuses(s *v1.PodStatus) []v1.ContainerStatus {
	return slices.Concat(s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses)
}

// summary reads like "Running a=ready b=CrashLoopBackOff#2 c=exit1".
func summary(s *v1.PodStatus) string {
	words := []string{strings.TrimSuffix(string(s.Phase)+"/"+s.Reason, "/")}
	for _, c := range containerStatuses(s) {
		word := "running"
		switch {
		case c.State.Waiting != nil:
			word = c.State.Waiting.Reason
		case c.State.Terminated != nil:
			word = fmt.Sprint("exit", c.State.Terminated.ExitCode)
		case c.Ready:
			word = "ready"
		}
		words = append(words, strings.TrimSuffix(fmt.Sprintf("%s=%s#%d", c.Name, word, c.RestartCount), "#0"))
	}
	return strings.Join(words, " ")
}

// newPod makes a pod whose UID is its name. A container's image is its name too.
func newPod(name string, policy v1.RestartPolicy, containers ...v1.Container) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name), Generation: 1},
		Spec:       v1.PodSpec{RestartPolicy: policy, Containers: containers, TerminationGracePeriodSeconds: new(int64(30))},
	}
}

func withInit(pod *v1.Pod, containers ...v1.Container) *v1.Pod {
	pod.Spec.InitContainers = containers
	return pod
}

func container(name string, edits ...func(*v1.Container)) v1.Container {
	c := v1.Container{Name: name, Image: name, Lifecycle: &v1.Lifecycle{}}
	for _, edit := range edits {
		edit(&c)
	}
	return c
}

func sidecar(c *v1.Container) { c.RestartPolicy = new(v1.ContainerRestartPolicyAlways) }

func command(words ...string) *v1.LifecycleHandler {
	return &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: words}}
}

func postStart(h *v1.LifecycleHandler) func(*v1.Container) {
	return func(c *v1.Container) { c.Lifecycle.PostStart = h }
}

func preStop(h *v1.LifecycleHandler) func(*v1.Container) {
	return func(c *v1.Container) { c.Lifecycle.PreStop = h }
}

// probe runs "check <name>" every second.
func probe(name string, failureThreshold int32) *v1.Probe {
	return &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"check", name}}},
		PeriodSeconds: 1, TimeoutSeconds: 1, SuccessThreshold: 1, FailureThreshold: failureThreshold,
	}
}

func (r *rig) setUnwell(name string, unwell bool) { r.locked(func() { r.unwell[name] = unwell }) }
