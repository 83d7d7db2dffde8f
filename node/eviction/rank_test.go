package eviction

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func wantOrder(t *testing.T, name v1.ResourceName, want ...candidate) {
	t.Helper()
	for i, first := range want {
		for _, later := range want[i+1:] {
			if order := evictionOrder(name); order(first, later) >= 0 || order(later, first) <= 0 {
				t.Errorf("%s: %s must go before %s", name, first.pod.Name, later.pod.Name)
			}
		}
	}
}

func TestMemoryOrder(t *testing.T) {
	using := func(bytes uint64, pod *v1.Pod) candidate {
		return weigh(pod, statsapi.PodStats{Memory: &statsapi.MemoryStats{WorkingSetBytes: &bytes}}, v1.ResourceMemory, contents{})
	}
	asks := func(bytes int64) podOption { return requests(v1.ResourceMemory, bytes) }
	wantOrder(t, v1.ResourceMemory,
		weigh(newPod("unmeasured", priority(9)), statsapi.PodStats{}, v1.ResourceMemory, contents{}),
		using(1, newPod("low priority", priority(-1))),
		using(90, newPod("infeasible resize", asks(5000), func(p *v1.Pod) {
			p.Status.Conditions = []v1.PodCondition{{Type: v1.PodResizePending, Reason: v1.PodReasonInfeasible}}
			granted := list(v1.ResourceMemory, 10)
			p.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "main", AllocatedResources: granted, Resources: &v1.ResourceRequirements{Requests: granted}}}
		})),
		using(50, newPod("large excess")),
		using(510, newPod("large, with a small excess", asks(500))),
		using(900, newPod("high priority", priority(5))),
		using(500, newPod("at its request", asks(500), priority(-5))),
		using(400, newPod("within its pod-level request", asks(1), func(p *v1.Pod) {
			p.Spec.Resources = &v1.ResourceRequirements{Requests: list(v1.ResourceMemory, 500)}
		})),
	)
}

func TestPIDOrder(t *testing.T) {
	wantOrder(t, resourcePIDs,
		candidate{pod: newPod("low priority", priority(-1)), measured: true},
		candidate{pod: newPod("unmeasured")},
		candidate{pod: newPod("many"), measured: true, used: 9},
		candidate{pod: newPod("few"), measured: true, used: 1},
	)
}

func takes(bytes uint64) *statsapi.FsStats { return &statsapi.FsStats{UsedBytes: &bytes} }

func TestOnlyWhatLiesOnTheShortDiskCounts(t *testing.T) {
	disk := func(capacity, available uint64) *statsapi.FsStats {
		return &statsapi.FsStats{CapacityBytes: new(capacity << 30), AvailableBytes: new(available << 30)}
	}
	a, later, twin, b := disk(500, 100), disk(500, 101), disk(500, 400), disk(900, 100)
	stats := statsapi.PodStats{EphemeralStorage: takes(11), Containers: []statsapi.ContainerStats{{Rootfs: takes(10)}}}
	for name, c := range map[string]struct {
		disks
		want []int64 // for nodefs and imagefs
	}{
		"one disk":            {disks{a, later, later}, []int64{11, 11}},
		"runtime's own disk":  {disks{a, b, b}, []int64{1, 10}},
		"two disks of a size": {disks{a, twin, twin}, []int64{1, 10}},
		"images apart":        {disks{a, b, a}, []int64{11, 0}},
	} {
		for i, signal := range []Signal{NodeFSAvailable, ImageFSAvailable} {
			equal(t, name+", "+string(signal), weigh(newPod("a"), stats, signal.resource(), c.behind(signal)).used, c.want[i])
		}
	}
}

func TestFilesystemWithoutAnInodeLimit(t *testing.T) {
	btrfs := &statsapi.FsStats{CapacityBytes: free(0), AvailableBytes: free(1), Inodes: new(uint64(0)), InodesFree: new(uint64(0))}
	_, read := disks{node: btrfs}.readings()[NodeFSInodesFree]
	equal(t, "has a reading", read, false)
}

func TestLimits(t *testing.T) {
	pod := newPod("a", storageLimit(10))
	pod.Spec.InitContainers = []v1.Container{{
		Name: "sidecar", RestartPolicy: new(v1.ContainerRestartPolicyAlways),
		Resources: v1.ResourceRequirements{Limits: list(v1.ResourceEphemeralStorage, 20)},
	}}
	pod.Spec.Volumes = []v1.Volume{{Name: "scratch"}}
	pod.Spec.Volumes[0].EmptyDir = &v1.EmptyDirVolumeSource{SizeLimit: resource.NewQuantity(5, resource.DecimalSI)}
	for usage, want := range map[[3]uint64]string{ // the volume, and each container's layer beside one byte of logs
		{5, 9, 14}: "",
		{6, 0, 0}:  `Usage of EmptyDir volume "scratch" exceeds the limit "5".`,
		{5, 9, 15}: `Pod ephemeral local storage usage exceeds the total limit of containers 30.`,
		{0, 10, 0}: `Container main exceeded its local ephemeral storage limit "10".`,
		{0, 0, 20}: `Container sidecar exceeded its local ephemeral storage limit "20".`,
	} {
		_, message := breachedLimit(pod, statsapi.PodStats{
			EphemeralStorage: takes(usage[0] + usage[1] + usage[2] + 2),
			VolumeStats:      []statsapi.VolumeStats{{Name: "scratch", FsStats: *takes(usage[0])}},
			Containers: []statsapi.ContainerStats{
				{Name: "main", Rootfs: takes(usage[1]), Logs: takes(1)}, {Name: "sidecar", Rootfs: takes(usage[2]), Logs: takes(1)},
			},
		})
		equal(t, "message", message, want)
	}
	onlyVolume := newPod("b", func(p *v1.Pod) { p.Spec.Volumes = slices.Clone(pod.Spec.Volumes) })
	equal(t, "have limits", []bool{hasStorageLimit(onlyVolume), hasStorageLimit(newPod("c", storageLimit(0)))}, []bool{true, false})
}
