package eviction

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
)

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

type podOption func(*v1.Pod)

func newPod(name string, options ...podOption) *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main"}}},
	}
	for _, option := range options {
		option(pod)
	}
	return pod
}

func list(name v1.ResourceName, amount int64) v1.ResourceList {
	return v1.ResourceList{name: *resource.NewQuantity(amount, resource.DecimalSI)}
}

func priority(value int32) podOption { return func(p *v1.Pod) { p.Spec.Priority = &value } }

func requests(name v1.ResourceName, amount int64) podOption {
	return func(p *v1.Pod) { p.Spec.Containers[0].Resources.Requests = list(name, amount) }
}

func storageLimit(amount int64) podOption {
	return func(p *v1.Pod) { p.Spec.Containers[0].Resources.Limits = list(v1.ResourceEphemeralStorage, amount) }
}

// load is an amount of each resource. The simulated node has 1000 of each.
type load struct{ memory, disk, inodes, pids uint64 }

// rig is a simulated node. Its pods take their whole grace to stop.
type rig struct {
	*Manager
	t     *testing.T
	store *store.Store
	start time.Time

	lock  sync.Mutex
	loads map[types.UID]load // with "" for the system's
	stuck types.UID          // never ends
	dead  *deadContainer
	// storageDelay is how long the runtime takes to answer, and walkDelay a pod's measurement.
	storageDelay, walkDelay time.Duration
	blind                   bool
	nodeCalls, podCalls     int
	// ends has "name at time, grace", and changes "condition=status at time".
	ends, changes, events []string
	last                  nodekit.Termination
}

func simulate(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		test(t, &rig{t: t, store: store.New(), start: time.Now(), loads: map[types.UID]load{}})
	})
}

func (r *rig) run(opts Options) {
	opts.Recorder = r
	opts.OnPressure = func(condition v1.NodeConditionType, under bool) {
		r.with(func() {
			r.changes = append(r.changes, fmt.Sprintf("%s=%t at %v", condition, under, time.Since(r.start)))
		})
	}
	var err error
	if r.Manager, err = New("node", r.store, r, r, opts); err != nil {
		r.t.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- r.Run(r.t.Context()) }()
	r.t.Cleanup(func() { equal(r.t, "Run", <-done, nil) })
	synctest.Wait()
}

func (r *rig) with(f func()) {
	r.lock.Lock()
	defer r.lock.Unlock()
	f()
}

// until lets time pass up to the given age of the rig.
func (r *rig) until(age time.Duration) {
	time.Sleep(time.Until(r.start.Add(age)))
	synctest.Wait()
}

func (r *rig) add(pod *v1.Pod, l load) {
	r.store.Put(nodekit.SourceAPI, pod)
	r.store.SetStatus(pod.UID, &v1.PodStatus{Phase: v1.PodRunning})
	r.set(pod.UID, l)
}

func (r *rig) set(uid types.UID, l load) { r.with(func() { r.loads[uid] = l }) }

func (r *rig) wantEnds(want ...string) {
	r.t.Helper()
	r.with(func() { equal(r.t, "evictions", r.ends, want) })
}

func (r *rig) Event(_ runtime.Object, _, reason, _ string) {
	r.with(func() { r.events = append(r.events, reason) })
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (r *rig) EndPod(ctx context.Context, uid types.UID, t nodekit.Termination) error {
	r.with(func() {
		r.ends, r.last = append(r.ends, fmt.Sprintf("%s at %v, %v", uid, time.Since(r.start), t.Grace)), t
	})
	if uid == r.stuck {
		t.Grace = 24 * time.Hour
	}
	if err := pause(ctx, t.Grace); err != nil {
		return err
	}
	r.store.SetStatus(uid, &v1.PodStatus{Phase: v1.PodFailed})
	r.set(uid, load{})
	return nil
}

func free(used uint64) *uint64 { return new(1000 - used) }

func (r *rig) NodeUsage() (statsapi.NodeStats, error) {
	r.lock.Lock()
	defer r.lock.Unlock()
	r.nodeCalls++
	return r.totals()
}

func (r *rig) totals() (statsapi.NodeStats, error) {
	if r.blind {
		return statsapi.NodeStats{}, errors.New("blind")
	}
	var sum load
	for _, l := range r.loads {
		sum = load{sum.memory + l.memory, sum.disk + l.disk, sum.inodes + l.inodes, sum.pids + l.pids}
	}
	return statsapi.NodeStats{
		Memory: &statsapi.MemoryStats{WorkingSetBytes: &sum.memory, AvailableBytes: free(sum.memory)},
		Rlimit: &statsapi.RlimitStats{MaxPID: new(int64(1000)), NumOfRunningProcesses: new(int64(sum.pids))},
		Fs:     &statsapi.FsStats{CapacityBytes: free(0), AvailableBytes: free(sum.disk), Inodes: free(0), InodesFree: free(sum.inodes)},
	}, nil
}

func (r *rig) NodeStorage(ctx context.Context) (statsapi.NodeStats, error) {
	if err := pause(ctx, r.storageDelay); err != nil {
		return statsapi.NodeStats{}, err
	}
	r.lock.Lock()
	defer r.lock.Unlock()
	node, err := r.totals()
	return statsapi.NodeStats{Fs: node.Fs, Runtime: &statsapi.RuntimeStats{ImageFs: node.Fs, ContainerFs: node.Fs}}, err
}

func (r *rig) PodUsage(pod *v1.Pod) (statsapi.PodStats, error) {
	r.lock.Lock()
	defer r.lock.Unlock()
	r.podCalls++
	l := r.loads[pod.UID]
	return statsapi.PodStats{
		Memory: &statsapi.MemoryStats{WorkingSetBytes: &l.memory}, ProcessStats: &statsapi.ProcessStats{ProcessCount: &l.pids},
		EphemeralStorage: &statsapi.FsStats{UsedBytes: &l.disk, InodesUsed: &l.inodes},
	}, nil
}

func (r *rig) PodStorage(ctx context.Context, pod *v1.Pod) (statsapi.PodStats, error) {
	if err := pause(ctx, r.walkDelay); err != nil {
		return statsapi.PodStats{}, err
	}
	stats, err := r.PodUsage(pod)
	r.with(func() {
		if r.dead == nil || r.dead.pod != pod.UID {
			return
		}
		layer := &statsapi.FsStats{UsedBytes: new(uint64)}
		if !time.Now().Before(r.dead.measuredAt) {
			layer = &statsapi.FsStats{Time: metav1.Now(), UsedBytes: new(r.loads[deadLoad].disk)}
		}
		stats.Containers = []statsapi.ContainerStats{{Name: "main", Rootfs: layer}}
		*stats.EphemeralStorage.UsedBytes += *layer.UsedBytes
	})
	return stats, err
}

// deadContainer is an exited container, whose files are the load named deadLoad.
type deadContainer struct {
	pod        types.UID
	finished   bool
	measuredAt time.Time
}

const deadLoad types.UID = "dead container"

func (r *rig) RemoveFinishedContainers(ctx context.Context, uid types.UID) (int, error) {
	finished := r.store.Get(uid).Status.Phase == v1.PodFailed
	r.with(func() { finished = finished || r.dead != nil && r.dead.finished })
	if !finished {
		return 0, nil
	}
	return r.RemoveExitedContainers(ctx, uid)
}

func (r *rig) RemoveExitedContainers(_ context.Context, uid types.UID) (removed int, _ error) {
	r.with(func() {
		if r.dead != nil && r.dead.pod == uid {
			r.dead, removed = nil, 1
			time.AfterFunc(2*time.Second, func() { r.set(deadLoad, load{}) }) // as containerd does
		}
	})
	return removed, nil
}

func hard(signal Signal, amount int64) Threshold {
	return Threshold{Signal: signal, Level: Level{Amount: amount}}
}

func soft(signal Signal, amount int64, grace time.Duration) Threshold {
	return Threshold{Signal: signal, Level: Level{Amount: amount}, GracePeriod: grace}
}
