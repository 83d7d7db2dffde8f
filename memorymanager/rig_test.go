package memorymanager

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubelet/config/v1beta1"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// The flags override these.
func init() {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "50")
}

const hugePages = "hugepages-1Gi"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sizes parses "4+2", which is 4 GiB of memory and 2 huge pages of 1 GiB.
func sizes(text string) (memory, pages int64) {
	_, _ = fmt.Sscanf(text, "%d+%d", &memory, &pages) // The pages may be left out.
	return memory, pages
}

// sysfsOf makes nodes that offer the given [sizes], once the config static has reserved its part.
func sysfsOf(nodes ...string) fstest.MapFS {
	sysfs := fstest.MapFS{}
	for id, text := range nodes {
		memory, pages := sizes(text)
		if id == 0 {
			memory++
		}
		dir := fmt.Sprint("devices/system/node/node", id)
		sysfs[dir+"/meminfo"] = &fstest.MapFile{Data: fmt.Appendf(nil, "Node %d MemTotal:   %d kB\nNode %[1]d MemFree: 1 kB\n", id, (memory+pages)<<20)}
		sysfs[dir+"/hugepages/hugepages-1048576kB/nr_hugepages"] = &fstest.MapFile{Data: fmt.Appendln(nil, pages)}
	}
	return sysfs
}

func reservation(node int32, kind v1.ResourceName, quantity string) v1beta1.MemoryReservation {
	return v1beta1.MemoryReservation{NumaNode: node, Limits: v1.ResourceList{kind: resource.MustParse(quantity)}}
}

var static = Config{Policy: Static, ReservedMemory: []v1beta1.MemoryReservation{reservation(0, "memory", "1Gi")}}

// newPod makes a Guaranteed pod of containers given as "name=[sizes]". Names that begin
// with "init" or "sidecar" are such.
func newPod(uid string, containers ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid), Name: uid}}
	for _, text := range containers {
		name, size, _ := strings.Cut(text, "=")
		memory, pages := sizes(size)
		limits := v1.ResourceList{"cpu": resource.MustParse("100m"), "memory": *resource.NewQuantity(memory<<30, resource.BinarySI)}
		if pages > 0 {
			limits[hugePages] = *resource.NewQuantity(pages<<30, resource.BinarySI)
		}
		c := v1.Container{Name: name, Resources: v1.ResourceRequirements{Requests: limits, Limits: limits}}
		if strings.HasPrefix(name, "sidecar") {
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
		}
		if c.RestartPolicy != nil || strings.HasPrefix(name, "init") {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		} else {
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

func admit(m *Manager, pod *v1.Pod) error {
	return m.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: pod})
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[*nodekit.RefusalError](err)
	return refused
}

// rig runs one manager after another, in a synctest bubble, and is their runtime.
type rig struct {
	t        *testing.T
	file     string
	sysfs    fstest.MapFS
	affinity nodekit.NUMAAffinity
	m        *Manager
	stop     func()

	mu sync.Mutex
	// mems has the cpuset.mems of each container, whose ID is "pod/name".
	mems      map[string]string
	events    []string
	updateErr error
}

func inRig(t *testing.T, sysfs fstest.MapFS, test func(*testing.T, *rig)) {
	file := filepath.Join(t.TempDir(), "memory_manager_state")
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, file: file, sysfs: sysfs, mems: map[string]string{}, stop: func() {}}
		defer func() { r.stop() }()
		r.restart(static)
		test(t, r)
	})
}

func (r *rig) build(config Config) {
	synctest.Wait()
	r.stop()
	r.m = must(New(config, Options{
		RootDir: filepath.Dir(r.file), Sysfs: r.sysfs, Containers: r, Recorder: r,
		Affinity: func(types.UID, string) nodekit.NUMAAffinity { return r.affinity },
	}))
}

func (r *rig) restart(config Config, running ...*v1.Pod) {
	r.build(config)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- r.m.Run(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		check(r.t, <-done)
	})
	for _, pod := range running {
		r.m.RestorePod(ctx, nodekit.RestoreArgs{Pod: pod})
	}
	synctest.Wait()
}

func (r *rig) LiveContainers(context.Context) (live []nodekit.LiveContainer, _ error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id := range r.mems {
		uid, name, _ := strings.Cut(id, "/")
		live = append(live, nodekit.LiveContainer{PodUID: types.UID(uid), Name: name, ID: nodekit.ContainerID{ID: id}})
	}
	return live, nil
}

func (r *rig) UpdateContainer(_ context.Context, id nodekit.ContainerID, values nodekit.CgroupValues) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.updateErr == nil {
		r.mems[id.ID] = values.MemoryNodes.String()
	}
	return r.updateErr
}

func (r *rig) failUpdates(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.updateErr = err
}

func (r *rig) Event(object runtime.Object, _, reason, _ string) {
	r.events = append(r.events, object.(*v1.ObjectReference).Name+" "+reason)
}

func (r *rig) start(pod *v1.Pod, name string) {
	r.t.Helper()
	c, _ := podspec.Find(pod, name)
	var values nodekit.CgroupValues
	check(r.t, r.m.ConfigureCgroup(r.t.Context(), nodekit.CgroupArgs{Pod: pod, Container: c.Container, Values: &values}))
	check(r.t, r.m.BeforeContainerStart(r.t.Context(), nodekit.StartArgs{Pod: pod, Container: c.Container}))
	r.mu.Lock()
	defer r.mu.Unlock()
	r.mems[string(pod.UID)+"/"+name] = values.MemoryNodes.String()
}

// run admits pods and starts their app containers.
func (r *rig) run(pods ...*v1.Pod) {
	r.t.Helper()
	for _, pod := range pods {
		check(r.t, admit(r.m, pod))
		for _, c := range pod.Spec.Containers {
			r.start(pod, c.Name)
		}
	}
}

func (r *rig) release(uid types.UID) {
	r.t.Helper()
	check(r.t, r.m.ReleasePod(r.t.Context(), nodekit.EndArgs{UID: uid}))
	r.mu.Lock()
	defer r.mu.Unlock()
	for id := range r.mems {
		if strings.HasPrefix(id, string(uid)+"/") {
			delete(r.mems, id)
		}
	}
}

// refuse expects a pod to be refused, and the state file to be as before.
func (r *rig) refuse(pod *v1.Pod, message string) {
	r.t.Helper()
	before := r.saved()
	if err := admit(r.m, pod); !isRefusal(err) || !strings.Contains(err.Error(), message) {
		r.t.Errorf("got %v, want a refusal with %q", err, message)
	}
	if after := r.saved(); after != before {
		r.t.Errorf("the refusal changed the state file from %s to %s", before, after)
	}
}

func (r *rig) saved() string {
	synctest.Wait()
	return string(must(os.ReadFile(r.file)))
}

// expect compares every container, given as "pod/name=nodes".
func (r *rig) expect(want ...string) {
	r.t.Helper()
	synctest.Wait()
	var got []string
	for id, mems := range r.mems {
		got = append(got, id+"="+mems)
	}
	slices.Sort(got)
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Errorf("containers (-want +got):\n%s", diff)
	}
}
