package cgroup

import (
	"math"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const ms = time.Millisecond

func configure(t *testing.T, m *Manager, pod *v1.Pod, c *v1.Container) nodekit.CgroupValues {
	t.Helper()
	values := nodekit.CgroupValues{Unified: map[string]string{}}
	check.Must(t, m.ConfigureCgroup(t.Context(), nodekit.CgroupArgs{Pod: pod, Container: c, Values: &values}))
	return values
}

// brief is the shares, quota and memory limit.
func brief(v nodekit.CgroupValues) [3]int64 {
	return [3]int64{v.CPUShares, v.CPUQuota.Microseconds(), v.MemoryLimit}
}

func TestSharesAndWeights(t *testing.T) {
	for milliCPU, want := range map[int64][2]int64{
		0: {2, 1}, 1: {2, 1}, 100: {102, 4}, 250: {256, 10}, 500: {512, 20}, 1000: {1024, 39}, 2000: {2048, 79},
		4000: {4096, 157}, 256000: {262144, 10000}, math.MaxInt64: {262144, 10000},
	} {
		if got := [2]int64{sharesOf(milliCPU), weightOf(sharesOf(milliCPU))}; got != want {
			t.Errorf("%dm gives shares and weight %v, want %v", milliCPU, got, want)
		}
	}
}

func TestPodValues(t *testing.T) {
	limited := sized("cpu=100m,memory=10Mi", "cpu=200m,memory=20Mi")
	apps := []v1.Container{limited}
	for name, test := range map[string]struct {
		spec v1.PodSpec
		want [3]int64
	}{
		"best effort ignores overhead": {v1.PodSpec{Containers: []v1.Container{{}}, Overhead: list("cpu=1,memory=1Gi")}, [3]int64{2, 0, 0}},
		"apps add up":                  {v1.PodSpec{Containers: []v1.Container{limited, limited}}, [3]int64{204, 40000, 40 * mi}},
		"an app lacks one limit":       {v1.PodSpec{Containers: []v1.Container{limited, sized("", "cpu=100m,memory=0")}}, [3]int64{102, 30000, 0}},
		"an init container lacks both": {v1.PodSpec{Containers: apps, InitContainers: []v1.Container{{}}}, [3]int64{102, 0, 0}},
		"init after a sidecar": {
			v1.PodSpec{Containers: apps, InitContainers: []v1.Container{sidecar(limited), sized("cpu=900m", "cpu=1,memory=1Mi")}},
			[3]int64{1024, 120000, 40 * mi},
		},
		"init before a sidecar": {
			v1.PodSpec{Containers: apps, InitContainers: []v1.Container{sized("cpu=1", "cpu=1,memory=1Mi"), sidecar(limited)}},
			[3]int64{1024, 100000, 40 * mi},
		},
		"overhead": {v1.PodSpec{Containers: apps, Overhead: list("cpu=150m,memory=5Mi")}, [3]int64{256, 35000, 25 * mi}},
		"overhead is no limit": {
			v1.PodSpec{Containers: []v1.Container{sized("cpu=100m", "")}, Overhead: list("cpu=150m,memory=5Mi")}, [3]int64{256, 0, 0},
		},
		"pod level": {
			v1.PodSpec{Containers: []v1.Container{{}, limited}, Resources: new(sized("cpu=1", "memory=1Gi").Resources)}, [3]int64{1024, 0, gi},
		},
		"the least quota":   {v1.PodSpec{Containers: []v1.Container{sized("cpu=1m", "cpu=1m")}}, [3]int64{2, 1000, 0}},
		"beyond the kernel": {v1.PodSpec{Containers: []v1.Container{sized("cpu=9E", "cpu=9E,memory=90E")}}, [3]int64{maxShares, 0, maxAmount}},
	} {
		m, _ := start(t, v2Host, Options{})
		if got := brief(m.podValues(&v1.Pod{Spec: test.spec})); got != test.want {
			t.Errorf("%s: shares, quota and memory are %v, want %v", name, got, test.want)
		}
	}
}

func TestQuotaOptions(t *testing.T) {
	pod := podOf("a", sized("cpu=2", "cpu=2"))
	for name, test := range map[string]struct {
		opts           Options
		pod, container time.Duration
	}{
		"period":         {Options{CPUPeriod: 10 * ms}, 20 * ms, 20 * ms},
		"no quota":       {Options{NoCPUQuota: true}, 0, 0},
		"exclusive CPUs": {Options{HasExclusiveCPUs: func(*v1.Pod) bool { return true }}, 0, 200 * ms},
	} {
		m, _ := start(t, v2Host, test.opts)
		if p, c := m.podValues(pod).CPUQuota, configure(t, m, pod, &pod.Spec.Containers[0]).CPUQuota; p != test.pod || c != test.container {
			t.Errorf("%s: the quotas are %v and %v, want %v and %v", name, p, c, test.pod, test.container)
		}
	}
}

func TestContainersInheritPodLevelLimits(t *testing.T) {
	m, _ := start(t, v2Host, Options{})
	pod := podOf("a", sized("", ""), sized("cpu=0", "memory=1Mi"), sized("cpu=250m", "cpu=500m"))
	pod.Spec.Resources = new(sized("cpu=1", "cpu=2,memory=1Gi").Resources)
	for i, want := range [][3]int64{{2048, 200000, gi}, {2, 200000, mi}, {256, 50000, gi}} {
		if got := brief(configure(t, m, pod, &pod.Spec.Containers[i])); got != want {
			t.Errorf("container %d has shares, quota and memory %v, want %v", i, got, want)
		}
	}
}

func TestHugePages(t *testing.T) {
	m, k := start(t, v2Host, Options{})
	const asked = "memory=1Mi,hugepages-2Mi=8Mi,hugepages-32Mi=32Mi"
	pod := podOf("a", sized(asked, asked), sized(asked, asked))
	prepare(t, m, pod)
	got := []map[string]uint64{
		configure(t, m, pod, &pod.Spec.Containers[0]).HugePageLimits, k.cgroups[m.PodPath(pod)].hugePages, k.cgroups[m.NodePath()].hugePages,
	}
	want := []map[string]uint64{{"2MB": 8 * mi, "1GB": 0}, {"2MB": 16 * mi, "1GB": 0}, {"2MB": 64 * mi, "1GB": 0}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("container, pod and node (-want +got):\n%s", diff)
	}
}

func TestOOMScore(t *testing.T) {
	asks := func(amounts ...string) (containers []v1.Container) {
		for _, amount := range amounts {
			containers = append(containers, sized("memory="+amount, ""))
		}
		return containers
	}
	for name, test := range map[string]struct {
		// The first container is the one that is scored.
		spec v1.PodSpec
		want int64
	}{
		"guaranteed":    {v1.PodSpec{Containers: []v1.Container{sized("cpu=1,memory=1Gi", "cpu=1,memory=1Gi")}}, -997},
		"best effort":   {v1.PodSpec{Containers: asks("0")}, 1000},
		"a tenth":       {v1.PodSpec{Containers: asks("1Gi")}, 900},
		"next to none":  {v1.PodSpec{Containers: asks("1")}, 999},
		"too much":      {v1.PodSpec{Containers: asks("8Ei")}, 3},
		"node critical": {v1.PodSpec{Containers: asks("0"), PriorityClassName: "system-node-critical", Priority: new(int32(2000001000))}, -997},
		"only critical": {v1.PodSpec{Containers: asks("0"), PriorityClassName: "system-cluster-critical", Priority: new(int32(2000000000))}, 1000},
		"small sidecar": {v1.PodSpec{InitContainers: []v1.Container{sidecar(asks("1")[0])}, Containers: asks("3Gi", "2Gi")}, 800},
		"large sidecar": {v1.PodSpec{InitContainers: []v1.Container{sidecar(asks("4Gi")[0])}, Containers: asks("2Gi")}, 600},
		"plain init":    {v1.PodSpec{InitContainers: asks("1"), Containers: asks("2Gi")}, 999},
		"pod level":     {v1.PodSpec{Containers: asks("1Gi", "0"), Resources: &asks("5Gi")[0].Resources}, 700},
	} {
		m, _ := start(t, v2Host, Options{})
		first := append(test.spec.InitContainers, test.spec.Containers...)[0]
		if got := configure(t, m, &v1.Pod{Spec: test.spec}, &first).OOMScoreAdj; got != test.want {
			t.Errorf("%s: the score is %d, want %d", name, got, test.want)
		}
	}
}

func TestSwapAndOOMGroup(t *testing.T) {
	bursting, fixed := podOf("a", sized("memory=1Gi", "memory=2Gi")), podOf("a", sized("memory=1Gi", "memory=1Gi"))
	critical := bursting.DeepCopy()
	critical.Spec.Priority = new(int32(2_000_000_000))
	swapping := Options{LimitedSwap: true, SingleProcessOOMKill: true}
	for name, test := range map[string]struct {
		host      host
		opts      Options
		pod       *v1.Pod
		unified   map[string]string
		swapLimit int64
	}{
		"v1":               {v1Host, Options{LimitedSwap: true}, bursting, map[string]string{}, 2 * gi},
		"v2":               {v2Host, Options{}, bursting, map[string]string{"memory.oom.group": "1", "memory.swap.max": "0"}, 0},
		"limited swap":     {v2Host, swapping, bursting, map[string]string{"memory.swap.max": "536870912"}, 0},
		"no room to burst": {v2Host, swapping, fixed, map[string]string{"memory.swap.max": "0"}, 0},
		"critical":         {v2Host, swapping, critical, map[string]string{"memory.swap.max": "0"}, 0},
	} {
		m, _ := start(t, test.host, test.opts)
		got := configure(t, m, test.pod, &test.pod.Spec.Containers[0])
		if !cmp.Equal(got.Unified, test.unified) || got.MemorySwapLimit != test.swapLimit {
			t.Errorf("%s: got %v and swap limit %d, want %v and %d", name, got.Unified, got.MemorySwapLimit, test.unified, test.swapLimit)
		}
	}
}

func TestSandboxKeepsOverheadApart(t *testing.T) {
	m, _ := start(t, v2Host, Options{})
	pod := podOf("a", sized("cpu=1", "cpu=2,memory=1Gi"))
	pod.Spec.Overhead = list("cpu=250m,memory=1Mi")
	var options nodekit.SandboxOptions
	check.Must(t, m.ConfigureSandbox(t.Context(), nodekit.SandboxArgs{Pod: pod, Options: &options}))
	if options.CgroupParent != "/kubepods/burstable/poda" ||
		brief(*options.Resources) != [3]int64{1024, 200000, gi} || brief(*options.Overhead) != [3]int64{256, 25000, mi} {
		t.Errorf("got %s, resources %+v, overhead %+v", options.CgroupParent, options.Resources, options.Overhead)
	}
}
