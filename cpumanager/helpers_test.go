package cpumanager

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
)

// The -rapid.seed flag overrides this.
func init() { _ = flag.Set("rapid.seed", "1") }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func set(list string) cpuset.CPUSet { return must(cpuset.Parse(list)) }

// machine numbers CPUs as x86 firmware does: every core's first thread, then the second.
// Each count is for the whole machine.
func machine(sockets, nodes, l3s, cores, threads int) *Topology {
	var cpus []CPU
	for id := range cores * threads {
		core := id % cores
		cpus = append(cpus, CPU{ID: id, Core: core, L3: core * l3s / cores, NUMANode: core * nodes / cores, Socket: core * sockets / cores})
	}
	return must(NewTopology(cpus))
}

// withCores is one socket that has the listed cores.
func withCores(cores ...string) *Topology {
	var cpus []CPU
	for core, threads := range cores {
		for _, id := range set(threads).List() {
			cpus = append(cpus, CPU{ID: id, Core: core})
		}
	}
	return must(NewTopology(cpus))
}

func without(t *Topology, offline cpuset.CPUSet) *Topology {
	return must(NewTopology(slices.DeleteFunc(t.CPUs(), func(cpu CPU) bool { return offline.Contains(cpu.ID) })))
}

func switchedOn(options ...string) map[string]string {
	on := map[string]string{}
	for _, name := range options {
		on[name] = "true"
	}
	return on
}

func staticPolicy(reserved string, options ...string) Policy {
	return must(NewPolicy(PolicyConfig{Name: "static", ReservedCPUs: set(reserved), Options: switchedOn(options...)}))
}

// newPod makes a Guaranteed pod of containers given as "name=cpu". Names that begin
// with "init" or "sidecar" are such.
func newPod(uid string, containers ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid), Name: uid}}
	for _, text := range containers {
		name, cpu, _ := strings.Cut(text, "=")
		amounts := v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse("1Gi")}
		c := v1.Container{Name: name, Resources: v1.ResourceRequirements{Requests: amounts, Limits: amounts}}
		switch {
		case strings.HasPrefix(name, "sidecar"):
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			fallthrough
		case strings.HasPrefix(name, "init"):
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

// host is a machine and its runtime, which outlast a manager. A container's ID is "pod/name".
type host struct {
	mu         sync.Mutex
	topology   *Topology
	containers map[string]nodekit.CgroupValues
	calls      int // to the runtime
	looks      int // at the topology
	events     []string
	// beforeUpdate may block or fail an update.
	beforeUpdate func(ctx context.Context, id string) error
	listErr      error
}

func newHost(t *Topology) *host {
	return &host{topology: t, containers: map[string]nodekit.CgroupValues{}}
}

func (h *host) change(edit func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	edit()
}

func (h *host) currentTopology() (*Topology, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.looks++
	return h.topology, nil
}

func (h *host) LiveContainers(context.Context) (live []nodekit.LiveContainer, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.calls++; h.listErr != nil {
		return nil, h.listErr
	}
	for id := range h.containers {
		uid, name, _ := strings.Cut(id, "/")
		live = append(live, nodekit.LiveContainer{PodUID: types.UID(uid), Name: name, ID: nodekit.ContainerID{ID: id}})
	}
	return live, nil
}

func (h *host) UpdateContainer(ctx context.Context, id nodekit.ContainerID, values nodekit.CgroupValues) error {
	var before func(context.Context, string) error
	h.change(func() { h.calls, before = h.calls+1, h.beforeUpdate })
	if before != nil {
		if err := before(ctx, id.ID); err != nil {
			return err
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if values.CPUs.IsEmpty() || !values.CPUs.IsSubsetOf(h.topology.online) {
		return fmt.Errorf("invalid CPU set %q", values.CPUs)
	}
	if current, ok := h.containers[id.ID]; ok {
		if current.CPUs = values.CPUs; values.CPUQuota != 0 {
			current.CPUQuota = values.CPUQuota
		}
		h.containers[id.ID] = current
	}
	return nil
}

func (h *host) Event(object runtime.Object, _, reason, message string) {
	h.change(func() {
		h.events = append(h.events, fmt.Sprintf("%s %s: %s", object.(*v1.ObjectReference).Name, reason, message))
	})
}

// create makes a container as pod/lifecycle would, and returns the step before its start.
func (h *host) create(m *Manager, pod *v1.Pod, c *v1.Container) (beforeStart func() error) {
	var values nodekit.CgroupValues
	err := m.ConfigureCgroup(context.Background(), nodekit.CgroupArgs{Pod: pod, Container: c, Values: &values})
	id := string(pod.UID) + "/" + c.Name
	h.change(func() { h.containers[id] = values })
	return func() error {
		return errors.Join(err, m.BeforeContainerStart(context.Background(), nodekit.StartArgs{Pod: pod, Container: c, ID: nodekit.ContainerID{ID: id}}))
	}
}

// launch admits a pod and starts its app containers.
func (h *host) launch(m *Manager, pod *v1.Pod) error {
	err := admit(m, pod)
	for i := 0; err == nil && i < len(pod.Spec.Containers); i++ {
		err = h.create(m, pod, &pod.Spec.Containers[i])()
	}
	return err
}

func (h *host) end(m *Manager, uid types.UID) error {
	h.change(func() {
		for id := range h.containers {
			if strings.HasPrefix(id, string(uid)+"/") {
				delete(h.containers, id)
			}
		}
	})
	return m.ReleasePod(context.Background(), nodekit.EndArgs{UID: uid})
}

func admit(m *Manager, pod *v1.Pod) error {
	return m.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: pod})
}
