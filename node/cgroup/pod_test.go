package cgroup

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const podA, burstable = "/kubepods/burstable/poda", "/kubepods/burstable"

var (
	small = podOf("a", sized("cpu=250m", "cpu=500m,memory=64Mi"))
	large = podOf("a", sized("cpu=1", "cpu=2,memory=256Mi"))
)

func TestResizeGoesOneWayAndOneResourceAtATime(t *testing.T) {
	for _, h := range []host{v1Host, v2Host} {
		m, k := start(t, h, Options{})
		ctx := t.Context()
		prepare(t, m, small)
		check.Must(t, errors.Join(m.ShrinkPod(ctx, large, v1.ResourceMemory), m.ShrinkPod(ctx, large, v1.ResourceCPU)))
		k.expect(t, podA, 256, 50*ms, 64*mi)
		check.Must(t, m.GrowPod(ctx, large, v1.ResourceMemory))
		k.expect(t, podA, 256, 50*ms, 256*mi)
		check.Must(t, m.GrowPod(ctx, large, v1.ResourceCPU))
		k.expect(t, podA, 1024, 200*ms, 256*mi)
		k.expect(t, burstable, 1024, unlimited, unlimited)

		check.Must(t, errors.Join(m.GrowPod(ctx, small, v1.ResourceMemory), m.GrowPod(ctx, small, v1.ResourceCPU)))
		k.expect(t, podA, 1024, 200*ms, 256*mi)
		check.Must(t, m.ShrinkPod(ctx, small, v1.ResourceCPU))
		k.expect(t, podA, 256, 50*ms, 256*mi)
		check.Must(t, m.ShrinkPod(ctx, small, v1.ResourceMemory))
		k.expect(t, podA, 256, 50*ms, 64*mi)
		k.expect(t, burstable, 256, unlimited, unlimited)
	}
}

func TestMemoryLimitNeverMeetsUsage(t *testing.T) {
	for _, from := range []*v1.Pod{large, podOf("a", sized("cpu=1", ""))} {
		m, k := start(t, v2Host, Options{})
		prepare(t, m, from)
		before := k.cgroups[podA].memory
		k.cgroups[podA].usage = 64 * mi
		err := m.ShrinkPod(t.Context(), small, v1.ResourceMemory)
		if !errors.Is(err, errInUse) {
			t.Fatalf("got %v, want a refusal", err)
		}
		k.cgroups[podA].usage++
		if again := m.ShrinkPod(t.Context(), small, v1.ResourceMemory); fmt.Sprint(again) != err.Error() {
			t.Errorf("the refusal changed from %q to %q, and with it the pod's status", err, again)
		}
		k.cgroups[podA].usage--
		// With only files in memory, the pod must still be able to start.
		prepare(t, m, small)
		k.expect(t, podA, 256, 50*ms, before)
		k.cgroups[podA].usage--
		check.Must(t, m.ShrinkPod(t.Context(), small, v1.ResourceMemory))
		k.expect(t, podA, 256, 50*ms, 64*mi)
	}
}

func TestCgroupFitsBeforeAContainerStarts(t *testing.T) {
	m, k := start(t, v2Host, Options{})
	prepare(t, m, small)
	check.Must(t, m.ConfigureContainer(t.Context(), nodekit.ContainerArgs{Pod: large}))
	k.expect(t, podA, 1024, 200*ms, 256*mi)

	check.Must(t, k.remove(podA))
	check.Must(t, m.ConfigureContainer(t.Context(), nodekit.ContainerArgs{Pod: small}))
	k.expect(t, podA, 256, 50*ms, 64*mi)
}

func TestQuotaFollowsExclusiveCPUs(t *testing.T) {
	exclusive := false
	m, k := start(t, v2Host, Options{HasExclusiveCPUs: func(*v1.Pod) bool { return exclusive }})
	prepare(t, m, large)
	for _, exclusive = range []bool{true, false} {
		m.repairPods(t.Context())
		k.expect(t, podA, 1024, map[bool]time.Duration{true: unlimited, false: 200 * ms}[exclusive], 256*mi)
	}
}

func TestFittingPodCostsNoWrite(t *testing.T) {
	m, k := start(t, v2Host, Options{})
	pod := podOf("a", sized("cpu=333m", "cpu=333m,memory=100M")) // Neither a whole weight nor whole pages.
	prepare(t, m, pod)
	k.writes = 0
	check.Must(t, m.ConfigureContainer(t.Context(), nodekit.ContainerArgs{Pod: pod}))
	if k.writes != 0 {
		t.Errorf("%d writes", k.writes)
	}
}

func TestNewPodCostsOneWrite(t *testing.T) {
	m, k := start(t, v2Host, Options{PodPIDLimit: 7})
	k.reads, k.writes = 0, 0
	prepare(t, m, podOf("a", sized("cpu=1,memory=1Gi", "cpu=1,memory=1Gi")))
	k.expect(t, "/kubepods/poda", 1024, 100*ms, gi)
	if pids := k.cgroups["/kubepods/poda"].pids; k.reads != 0 || k.writes != 1 || pids != 7 {
		t.Errorf("%d reads, %d writes and a limit of %d processes; want 0, 1 and 7", k.reads, k.writes, pids)
	}
}

// A static pod is restored at once, and the others only when the API server answers.
func TestPodsKeepTheirSharesUntilTheyAreKnown(t *testing.T) {
	for _, h := range []host{v1Host, v2Host} {
		m, k := start(t, h, Options{})
		static := podOf("static", sized("cpu=250m", ""))
		prepare(t, m, podOf("unknown", sized("cpu=2", "")))
		prepare(t, m, static)

		m = startOn(t, h, k, Options{})
		m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: static})
		prepare(t, m, static)
		const want, oneWeight = 2304, 27
		if got := k.cgroups[burstable].shares; got > want || got < want-oneWeight {
			t.Errorf("the class has %d shares, want %d", got, want)
		}
		check.Must(t, m.ReleasePod(t.Context(), nodekit.EndArgs{UID: "unknown"}))
		k.expect(t, burstable, 256, unlimited, unlimited)
	}
}

func TestRestart(t *testing.T) {
	m, k := start(t, v2Host, Options{})
	other := podOf("b", sized("cpu=500m", ""))
	prepare(t, m, large)
	prepare(t, m, other)
	k.cgroups[podA].running = true
	check.Must(t, k.create("/kubepods/podc")) // The agent died before it set any limit.
	check.Must(t, k.create("/kubepods/besteffort/monitor"))

	m = startOn(t, v2Host, k, Options{PodPIDLimit: 7})
	k.expect(t, burstable, 1536, unlimited, unlimited)
	m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: small})
	m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: other})
	prepare(t, m, small)
	k.expect(t, podA, 1024, 200*ms, 256*mi)
	k.expect(t, burstable, 768, unlimited, unlimited)
	if got := k.cgroups[podA].pids; got != 7 {
		t.Errorf("the pod may have %d processes, want 7", got)
	}
	prepare(t, m, podOf("c", sized("cpu=1,memory=1Gi", "cpu=1,memory=1Gi")))
	k.expect(t, "/kubepods/podc", 1024, 100*ms, gi)

	uids, err := m.ListLeftovers(t.Context())
	if slices.Sort(uids); !slices.Equal(uids, []types.UID{"a", "b", "c"}) {
		t.Errorf("the leftovers are %v, %v", uids, err)
	}
}

func TestPodsComeAndGoAtOnce(t *testing.T) {
	m, k := start(t, v2Host, Options{})
	var pods sync.WaitGroup
	for i := range 100 {
		pods.Go(func() {
			ctx, end := t.Context(), nodekit.EndArgs{UID: types.UID(strconv.Itoa(i))}
			err := m.PreparePod(ctx, nodekit.PodArgs{Pod: podOf(end.UID, sized("cpu=100m", ""))})
			if i >= 10 {
				err = errors.Join(err, m.ReleasePod(ctx, end), m.CleanUpPod(ctx, end), m.ReleasePod(ctx, end), m.CleanUpPod(ctx, end))
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	pods.Wait()
	if got := weightOf(k.cgroups[burstable].shares); got != weightOf(1024) {
		t.Errorf("the class has the weight %d", got)
	}
	if left, err := k.children(burstable); len(left) != 10 {
		t.Errorf("%d cgroups are left, want 10: %v", len(left), err)
	}
}
