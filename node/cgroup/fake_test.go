package cgroup

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	mi = 1 << 20
	gi = 1 << 30
)

type fakeCgroup struct {
	controls
	usage    int64
	running  bool
	oomGroup bool
	cpus     string
}

// fakeKernel refuses a memory limit below usage, as cgroup v1 does.
type fakeKernel struct {
	v2      bool
	mu      sync.Mutex
	cgroups map[string]*fakeCgroup
	writes  int
	// reads counts those of a cgroup's values and processes.
	reads int
	// cpusetReads counts the comparisons of a cpuset with its parent.
	cpusetReads int
}

func (k *fakeKernel) with(cgroup string, use func(*fakeCgroup)) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.cgroups[cgroup] == nil {
		return fmt.Errorf("%s: %w", cgroup, fs.ErrNotExist)
	}
	use(k.cgroups[cgroup])
	return nil
}

func (*fakeKernel) dir(string, string) string { return "" }

func (*fakeKernel) bequeathCPUs(string) error { return nil }

func (k *fakeKernel) groupOOMKills(cgroup string) error {
	return k.with(cgroup, func(c *fakeCgroup) { c.oomGroup = true })
}

func (k *fakeKernel) exists(cgroup string) bool { return k.with(cgroup, func(*fakeCgroup) {}) == nil }
func (k *fakeKernel) limitsSwap(string) bool    { return true }

func (k *fakeKernel) create(cgroup string) error {
	return k.with(path.Dir(cgroup), func(*fakeCgroup) {
		k.cgroups[cgroup] = cmp.Or(k.cgroups[cgroup], &fakeCgroup{controls: controls{shares: 1024, quota: unlimited, memory: unlimited}})
	})
}

func (k *fakeKernel) remove(cgroup string) error {
	return k.with("/", func(*fakeCgroup) {
		maps.DeleteFunc(k.cgroups, func(path string, _ *fakeCgroup) bool { return within(path, cgroup) })
	})
}

func (k *fakeKernel) set(cgroup string, to controls) (refused error) {
	err := k.with(cgroup, func(c *fakeCgroup) {
		k.writes++
		if to.memory > 0 && to.memory < c.usage {
			refused = fmt.Errorf("%s is busy", cgroup)
			return
		}
		c.shares, c.quota, c.period = cmp.Or(to.shares, c.shares), cmp.Or(to.quota, c.quota), cmp.Or(to.period, c.period)
		c.memory, c.pids = cmp.Or(to.memory, c.memory), cmp.Or(to.pids, c.pids)
		if to.hugePages != nil {
			c.hugePages = to.hugePages
		}
		if to.files != nil {
			c.files = to.files
		}
	})
	return cmp.Or(err, refused)
}

func (k *fakeKernel) inheritCPUs(cgroup string) (widened bool, err error) {
	err = k.with(cgroup, func(c *fakeCgroup) {
		want := k.cgroups[path.Dir(cgroup)].cpus
		widened, c.cpus = c.cpus != want, want
		k.cpusetReads++
	})
	return widened, err
}

func (k *fakeKernel) children(cgroup string) (names []string, err error) {
	err = k.with(cgroup, func(*fakeCgroup) {
		for child := range k.cgroups {
			if path.Dir(child) == cgroup {
				names = append(names, path.Base(child))
			}
		}
	})
	return names, err
}

func (k *fakeKernel) hasProcesses(cgroup string) (running bool, err error) {
	err = k.with(cgroup, func(c *fakeCgroup) { running, k.reads = c.running, k.reads+1 })
	return running, err
}

func (k *fakeKernel) cpu(cgroup string) (values cpuControls, err error) {
	err = k.with(cgroup, func(c *fakeCgroup) { values, k.reads = cpuControls{c.shares, c.quota, c.period}, k.reads+1 })
	if k.v2 {
		values.weight = weightOf(values.weight)
	}
	return values, err
}

func (k *fakeKernel) memoryLimit(cgroup string) (limit int64, err error) {
	err = k.with(cgroup, func(c *fakeCgroup) { limit, k.reads = max(c.memory, 0)&^4095, k.reads+1 })
	return limit, err
}

func (k *fakeKernel) memoryUsage(cgroup string) (usage int64, err error) {
	err = k.with(cgroup, func(c *fakeCgroup) { usage = c.usage })
	return usage, err
}

var (
	testCapacity = list("cpu=4,memory=10Gi,hugepages-2Mi=64Mi")
	v2Host       = host{v2: true, systemd: true, hugePageSizes: []string{"2MB", "1GB"}, pids: 1000, pageSize: 4096, swap: 5 * gi}
	v1Host       = host{pids: 1000, pageSize: 4096}
)

func newKernel(h host, existing ...string) *fakeKernel {
	k := &fakeKernel{v2: h.v2, cgroups: map[string]*fakeCgroup{"/": {}}}
	for _, cgroup := range existing {
		k.cgroups[cgroup] = &fakeCgroup{}
	}
	return k
}

func start(t *testing.T, h host, opts Options) (*Manager, *fakeKernel) {
	t.Helper()
	k := newKernel(h)
	return startOn(t, h, k, opts), k
}

func startOn(t *testing.T, h host, k *fakeKernel, opts Options) *Manager {
	t.Helper()
	m, err := newManager(testCapacity, opts, h, k)
	check.Must(t, err)
	check.Must(t, m.Setup(t.Context()))
	return m
}

func prepare(t *testing.T, m *Manager, pod *v1.Pod) {
	t.Helper()
	check.Must(t, m.PreparePod(t.Context(), nodekit.PodArgs{Pod: pod}))
}

// expect checks a cgroup's shares, quota and memory limit.
func (k *fakeKernel) expect(t *testing.T, cgroup string, shares int64, quota time.Duration, memory int64) {
	t.Helper()
	check.Must(t, k.with(cgroup, func(c *fakeCgroup) {
		t.Helper()
		if c.shares != shares || c.quota != quota || c.memory != memory {
			t.Errorf("%s has shares %d, quota %v, memory %d; want %d, %v, %d", cgroup, c.shares, c.quota, c.memory, shares, quota, memory)
		}
	}))
}

func list(text string) v1.ResourceList {
	amounts := v1.ResourceList{}
	for pair := range strings.FieldsFuncSeq(text, func(c rune) bool { return c == ',' }) {
		name, amount, _ := strings.Cut(pair, "=")
		amounts[v1.ResourceName(name)] = resource.MustParse(amount)
	}
	return amounts
}

func sized(requests, limits string) v1.Container {
	return v1.Container{Resources: v1.ResourceRequirements{Requests: list(requests), Limits: list(limits)}}
}

func sidecar(c v1.Container) v1.Container {
	c.Name, c.RestartPolicy = "sidecar", new(v1.ContainerRestartPolicyAlways)
	return c
}

func podOf(uid types.UID, containers ...v1.Container) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{Containers: containers}}
}
