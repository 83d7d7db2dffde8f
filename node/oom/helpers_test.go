package oom

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// rig plays the kernel for a watcher. Its pods are "web" and "db".
type rig struct {
	*testing.T
	v2   bool
	opts Options
	pods *store.Store
	stop func()
	// counters are by cgroup.
	counters map[string]counter

	mu      sync.Mutex
	wake    func()
	records []string
	overrun bool
	events  []string
}

// onBothVersions runs a test on cgroup v1 and v2.
func onBothVersions(t *testing.T, test func(r *rig)) {
	t.Run("v1", func(t *testing.T) { withRig(t, false, test) })
	t.Run("v2", func(t *testing.T) { withRig(t, true, test) })
}

func withRig(t *testing.T, v2 bool, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, v2: v2, pods: store.New(nodekit.SourceAPI), counters: map[string]counter{}, opts: Options{
			CgroupOfPod: func(pod *v1.Pod) string { return "/kubepods/" + pod.Name },
			CgroupMount: t.TempDir(),
			RootDir:     t.TempDir(),
		}}
		if v2 {
			check.Must(t, os.WriteFile(filepath.Join(r.opts.CgroupMount, "cgroup.controllers"), nil, 0o600))
		}
		r.put("web")
		r.put("db")
		r.pods.MarkSynced(nodekit.SourceAPI)
		r.show(running("a1"))
		r.start()
		defer func() { r.stop() }()
		time.Sleep(time.Hour)
		test(r)
	})
}

func (r *rig) put(name string) {
	r.pods.Put(nodekit.SourceAPI, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main"}}},
	})
}

func (r *rig) start() {
	w, err := New("node", r.pods, r, r.opts)
	check.Must(r, err)
	w.openLog = func(wake func()) (kernelLog, error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.wake, r.records = wake, nil
		return r, nil
	}
	ctx, cancel := context.WithCancel(r.Context())
	done := make(chan error)
	go func() { done <- w.Run(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		check.Must(r, <-done)
	})
	synctest.Wait()
}

func (r *rig) restart() {
	r.stop()
	r.start()
}

func (r *rig) drain(each func([]byte)) bool {
	r.mu.Lock()
	records, overrun := r.records, r.overrun
	r.records, r.overrun = nil, false
	r.mu.Unlock()
	for _, record := range records {
		each([]byte(record))
	}
	return overrun
}

func (r *rig) close() {}

func (r *rig) log(records ...string) {
	r.mu.Lock()
	r.records = append(r.records, records...)
	r.wake()
	r.mu.Unlock()
	synctest.Wait()
}

func (r *rig) dir(cgroup string) string {
	return filepath.Join(findHierarchy(r.opts.CgroupMount).mount, cgroup)
}

// count adds to a cgroup's counter and, on v2, to those above it.
func (r *rig) count(cgroup string, more counter) {
	c := counter{r.counters[cgroup].Kills + more.Kills, r.counters[cgroup].Groups + more.Groups}
	r.counters[cgroup] = c
	name, content := counterFileV1, fmt.Sprintf("oom_kill_disable 0\nunder_oom 0\noom_kill %d\n", c.Kills)
	if r.v2 {
		name, content = counterFileV2, fmt.Sprintf("max 70\noom 9\noom_kill %d\noom_group_kill %d\n", c.Kills, c.Groups)
	}
	check.Must(r, os.MkdirAll(r.dir(cgroup), 0o700))
	check.Must(r, os.WriteFile(r.dir(cgroup)+"/new", []byte(content), 0o600))
	check.Must(r, os.Rename(r.dir(cgroup)+"/new", filepath.Join(r.dir(cgroup), name)))
	if r.v2 && cgroup != "/kubepods" {
		r.count(filepath.Dir(cgroup), more)
	}
}

// kill has tail killed at its container's limit.
func (r *rig) kill(cgroup string) {
	r.log(chosenRecord(cgroup, cgroup, "tail", 7))
	r.killQuietly(cgroup)
}

// killQuietly is a kill when the kernel has stopped naming victims' cgroups.
func (r *rig) killQuietly(cgroup string) {
	r.count(cgroup, counter{Kills: 1})
	r.log(killedRecord(cgroupFull, "tail", 7))
}

func (r *rig) removeCgroup(cgroup string) { check.Must(r, os.RemoveAll(r.dir(cgroup))) }

func running(id string) v1.ContainerStatus {
	return v1.ContainerStatus{Name: "main", ContainerID: "cri://" + id, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}
}

func oomKilled(id string, code int32) v1.ContainerStatus {
	end := &v1.ContainerStateTerminated{ContainerID: "cri://" + id, Reason: "OOMKilled", ExitCode: code, FinishedAt: metav1.Now()}
	return v1.ContainerStatus{Name: "main", ContainerID: end.ContainerID, State: v1.ContainerState{Terminated: end}}
}

// show sets the status of web's container.
func (r *rig) show(status v1.ContainerStatus) {
	r.pods.SetStatus("web", &v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{status}})
	synctest.Wait()
}

func (r *rig) Event(object runtime.Object, _, reason, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ref := object.(*v1.ObjectReference)
	r.events = append(r.events, fmt.Sprintf("%s/%s %s: %s", ref.Name, ref.FieldPath, reason, message))
}

func (r *rig) takeEvents() []string {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	events := r.events
	r.events = nil
	return events
}

// expect waits for all the events that are to come.
func (r *rig) expect(want ...string) {
	r.Helper()
	time.Sleep(time.Hour)
	check.Equal(r, "the events", r.takeEvents(), want)
}
