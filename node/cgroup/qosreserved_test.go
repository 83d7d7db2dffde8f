package cgroup

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func wantClassLimits(t *testing.T, m *Manager, k *fakeKernel, burstable, bestEffort int64) {
	t.Helper()
	for class, want := range map[v1.PodQOSClass]int64{v1.PodQOSBurstable: burstable, v1.PodQOSBestEffort: bestEffort} {
		got, err := k.memoryLimit(m.QOSPath(class))
		check.Must(t, err)
		check.Equal(t, "the limit of "+string(class)+" pods", got, want)
	}
}

func TestMemoryIsReservedFromLowerClasses(t *testing.T) {
	m, k := start(t, v2Host, Options{QOSReservedMemory: 50, System: Reservation{Resources: list("memory=2Gi")}})
	prepare(t, m, podOf("guaranteed", sized("cpu=1,memory=4Gi", "cpu=1,memory=4Gi")))
	prepare(t, m, podOf("burstable", sized("memory=2Gi", "")))
	wantClassLimits(t, m, k, 6*gi, 5*gi)
	check.Must(t, m.GrowPod(t.Context(), podOf("burstable", sized("memory=4Gi", "")), v1.ResourceMemory))
	wantClassLimits(t, m, k, 6*gi, 4*gi)
	check.Must(t, m.ReleasePod(t.Context(), nodekit.EndArgs{UID: "guaranteed"}))
	wantClassLimits(t, m, k, 8*gi, 6*gi)

	m, k = start(t, v2Host, Options{})
	prepare(t, m, podOf("guaranteed", sized("cpu=1,memory=4Gi", "cpu=1,memory=4Gi")))
	wantClassLimits(t, m, k, 0, 0)
}

func TestReserveCountsRestoredPodsAndEndsWithItsSetting(t *testing.T) {
	m, k := start(t, v2Host, Options{QOSReservedMemory: 100})
	m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: podOf("old", sized("memory=2Gi", ""))})
	prepare(t, m, podOf("new", sized("memory=1Gi", "")))
	wantClassLimits(t, m, k, 10*gi, 7*gi)

	m.opts.QOSReservedMemory = 0
	check.Must(t, m.Setup(t.Context()))
	wantClassLimits(t, m, k, 0, 0)
}

func TestClassThatUsesTooMuchGrowsNoFurther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, k := start(t, v1Host, Options{QOSReservedMemory: 100})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() { _ = m.Run(ctx) }()
		use := func(bytes int64) {
			check.Must(t, k.with(m.QOSPath(v1.PodQOSBestEffort), func(c *fakeCgroup) { c.usage = bytes }))
		}
		use(7 * gi)
		prepare(t, m, podOf("burstable", sized("memory=10Gi", "")))
		synctest.Wait()
		wantClassLimits(t, m, k, 10*gi, 7*gi)
		use(0)
		time.Sleep(limitRetryInterval)
		synctest.Wait()
		wantClassLimits(t, m, k, 10*gi, v1Host.pageSize)
	})
}

func TestSandboxIsSizedByTheLimitsThatThereAre(t *testing.T) {
	m, _ := start(t, v2Host, Options{})
	var options nodekit.SandboxOptions
	pod := podOf("p", sized("cpu=250m", "cpu=500m,memory=64Mi"), sized("", ""))
	check.Must(t, m.ConfigureSandbox(t.Context(), nodekit.SandboxArgs{Pod: pod, Options: &options}))
	got := options.Resources
	check.Equal(t, "shares, quota and memory", []int64{got.CPUShares, got.CPUQuota.Milliseconds(), got.MemoryLimit}, []int64{256, 50, 64 * mi})
}
