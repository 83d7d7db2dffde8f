package contention

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func write(t testing.TB, file, content string) {
	t.Helper()
	check.Must(t, os.MkdirAll(filepath.Dir(file), 0o755))
	check.Must(t, os.WriteFile(file, []byte(content), 0o644))
}

type owner struct {
	pod      podSerial
	instance instanceSerial
}

// fakeKernel has the tables and no programs. The monitor's lock guards it.
type fakeKernel struct {
	owners   map[cgroupID]owner
	counters map[instanceSerial]cpuStats
	pairs    map[pair]Cost
	full     bool
	closed   bool
}

func (k *fakeKernel) attach() error { return nil }
func (k *fakeKernel) close()        { k.closed = true }

func (k *fakeKernel) track(id cgroupID, pod podSerial, instance instanceSerial) error {
	if k.full {
		return errors.New("the table is full")
	}
	k.owners[id] = owner{pod, instance}
	if instance != 0 {
		k.counters[instance] = cpuStats{}
	}
	return nil
}

func (k *fakeKernel) untrack(id cgroupID, instance instanceSerial) error {
	delete(k.owners, id)
	delete(k.counters, instance)
	return nil
}

func (k *fakeKernel) cpuStats(instance instanceSerial) (cpuStats, error) {
	stats, ok := k.counters[instance]
	if !ok {
		return stats, errors.New("no such key")
	}
	return stats, nil
}

func (k *fakeKernel) offences() (map[pair]Cost, error) { return maps.Clone(k.pairs), nil }

func (k *fakeKernel) forget(p pair) error {
	delete(k.pairs, p)
	return nil
}

// rig is a running monitor over a fake kernel and a directory of cgroups. Its pods
// have one container, "main".
type rig struct {
	*Monitor
	t      *testing.T
	fake   *fakeKernel
	stop   func()
	events []string
}

const interval = 10 * time.Second

func withRig(t *testing.T, opts Options, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, fake: &fakeKernel{owners: map[cgroupID]owner{}, counters: map[instanceSerial]cpuStats{}, pairs: map[pair]Cost{}}}
		opts.CgroupMount, opts.Recorder = t.TempDir(), r
		write(t, opts.CgroupMount+"/cgroup.controllers", "")
		var err error
		r.Monitor, err = newMonitor(opts, func() (kernel, error) { return r.fake, nil })
		check.Must(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		result := make(chan error)
		go func() { result <- r.Run(ctx) }()
		r.stop = sync.OnceFunc(func() {
			cancel()
			if err := <-result; err != nil {
				t.Error(err)
			}
		})
		defer r.stop()
		synctest.Wait()
		test(t, r)
	})
}

func (r *rig) Event(object runtime.Object, _, reason, message string) {
	r.events = append(r.events, fmt.Sprintf("%s %s: %s", object.(*v1.ObjectReference).Name, reason, message))
}

// wantEvents checks the events since its last call.
func (r *rig) wantEvents(want ...string) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if diff := cmp.Diff(want, r.events); diff != "" {
		r.t.Errorf("events (-want +got):\n%s", diff)
	}
	r.events = nil
}

func (r *rig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func newPod(namespace, name string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(namespace + "-" + name)},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main"}}},
	}
}

func (r *rig) dir(pod *v1.Pod, id string) string {
	return filepath.Join(r.opts.CgroupMount, "kubepods/burstable/pod"+string(pod.UID), id)
}

func running(id string, since time.Time) v1.ContainerStatus {
	return v1.ContainerStatus{Name: "main", ContainerID: "cri://" + id, State: v1.ContainerState{
		Running: &v1.ContainerStateRunning{StartedAt: metav1.NewTime(since)},
	}}
}

func oomKilled(id string, at time.Time) v1.ContainerState {
	return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{Reason: "OOMKilled", ContainerID: "cri://" + id, FinishedAt: metav1.NewTime(at)}}
}

func (r *rig) set(pod *v1.Pod, phase v1.PodPhase, status v1.ContainerStatus) {
	r.SetPod(pod, &v1.PodStatus{Phase: phase, ContainerStatuses: []v1.ContainerStatus{status}})
	synctest.Wait()
}

func (r *rig) start(pod *v1.Pod, id string) *v1.Pod {
	check.Must(r.t, os.MkdirAll(r.dir(pod, id), 0o755))
	r.set(pod, v1.PodRunning, running(id, time.Now()))
	return pod
}

func (r *rig) remove(pod *v1.Pod) {
	r.RemovePod(pod.UID)
	synctest.Wait()
}

// hinder has the victim wait once for the offender.
func (r *rig) hinder(victim, offender *v1.Pod, delay time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	key := pair{r.pods[victim.UID].containers["main"].running.serial, r.pods[offender.UID].serial}
	stats := r.fake.counters[key.victim]
	stats.waits.counts[1]++
	stats.neighbours = stats.neighbours.plus(Cost{delay, 1})
	r.fake.counters[key.victim], r.fake.pairs[key] = stats, r.fake.pairs[key].plus(Cost{delay, 1})
}

func (r *rig) setKills(pod *v1.Pod, id string, kills int) {
	write(r.t, r.dir(pod, id)+"/memory.events", fmt.Sprintf("oom 9\noom_kill %d\noom_group_kill 7\n", kills))
}

func (r *rig) stats(pod *v1.Pod) (stats Stats, ok bool) {
	all, err := r.Stats()
	check.Must(r.t, err)
	for _, s := range all {
		if s.Pod.UID == pod.UID {
			return s, true
		}
	}
	return stats, false
}

func (r *rig) wantTables(owners, counters, pairs int) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if k := r.fake; len(k.owners) != owners || len(k.counters) != counters || len(k.pairs) != pairs {
		r.t.Errorf("want %d owners, %d counters and %d pairs, got %+v", owners, counters, pairs, *k)
	}
}
