package cgroup

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestBadOptions(t *testing.T) {
	kube := []Enforcement{KubeReserved}
	for _, test := range []struct {
		host host
		opts Options
		want string
	}{
		{v1Host, Options{RequireV2: true}, "failCgroupV1"},
		{v1Host, Options{Systemd: true}, "does not run systemd"},
		{v2Host, Options{CPUPeriod: time.Minute}, "CPU period"},
		{v2Host, Options{Root: "/gone"}, "/gone does not exist"},
		{v2Host, Options{Systemd: true, Root: "a--b.slice"}, "invalid slice"},
		{v2Host, Options{Enforce: []Enforcement{"pod"}}, `"pod": no such level`},
		{v2Host, Options{Enforce: []Enforcement{Pods}, ContainersOnly: true}, "no cgroups above"},
		{v2Host, Options{Enforce: kube}, "needs a cgroup"},
		{v2Host, Options{Enforce: kube, Kube: Reservation{Cgroup: "/gone"}}, "/gone does not exist"},
		{v2Host, Options{Enforce: kube, Kube: Reservation{Cgroup: "/kubepods/a"}}, "among those of the pods"},
		{v2Host, Options{Enforce: kube, Systemd: true, Kube: Reservation{Cgroup: "/system.slice/a.service"}}, "must be a slice"},
		{v2Host, Options{Kube: Reservation{Resources: list("memory=10Gi")}}, "no memory"},
		{v2Host, Options{Root: "/a/b", Enforce: kube, Kube: Reservation{Cgroup: "/a"}}, "holds that of the pods"},
		{v2Host, Options{Kube: Reservation{Resources: list("memory=-1")}}, "negative amount of memory"},
		{v2Host, Options{Kube: Reservation{Resources: list("cpu=5")}}, "no cpu"},
		{v2Host, Options{System: Reservation{Resources: list("pid=1000")}}, "no pid"},
	} {
		m, err := newManager(testCapacity, test.opts, test.host, newKernel(test.host))
		if err == nil {
			err = m.Setup(t.Context())
		}
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%+v: got %v, want an error with %q", test.opts, err, test.want)
		}
	}
}

func TestReservations(t *testing.T) {
	k := newKernel(v2Host, "/system.slice", "/kube.slice")
	opts := Options{
		Systemd: true, Enforce: []Enforcement{Pods, SystemReserved, SystemReservedCompressible, KubeReservedCompressible},
		System: Reservation{list("cpu=1,memory=1Gi,pid=100"), "/system.slice"}, Kube: Reservation{list("cpu=500m,memory=2Gi"), "/kube"},
	}
	startOn(t, v2Host, k, opts)
	k.expect(t, "/kubepods.slice", 2560, unlimited, 7*gi)
	k.expect(t, "/kubepods.slice/kubepods-burstable.slice", 2, unlimited, unlimited)
	k.expect(t, "/kubepods.slice/kubepods-besteffort.slice", 2, unlimited, unlimited)
	k.expect(t, "/system.slice", 1024, 0, gi)
	k.expect(t, "/kube.slice", 512, 0, 0)
	if pods, system := k.cgroups["/kubepods.slice"].pids, k.cgroups["/system.slice"].pids; pods != 900 || system != 100 {
		t.Errorf("pods may have %d processes and the system %d, want 900 and 100", pods, system)
	}

	opts.Enforce = []Enforcement{}
	startOn(t, v2Host, k, opts)
	k.expect(t, "/kubepods.slice", 4096, unlimited, 10*gi)
}

func TestReservationsInOneCgroupAddUp(t *testing.T) {
	for level, memory := range map[Enforcement]int64{KubeReserved: 3 * gi, KubeReservedCompressible: 0} {
		k := newKernel(v2Host, "/daemons")
		startOn(t, v2Host, k, Options{
			Enforce: []Enforcement{SystemReserved, level},
			System:  Reservation{list("cpu=1,memory=2Gi"), "/daemons"}, Kube: Reservation{list("cpu=500m,memory=1Gi"), "/daemons"},
		})
		k.expect(t, "/daemons", 1536, 0, memory)
	}
}

func TestRaisedReservationWaitsForPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, k := start(t, v1Host, Options{})
		k.cgroups["/kubepods"].usage = 9 * gi
		m := startOn(t, v1Host, k, Options{Kube: Reservation{Resources: list("cpu=1,memory=2Gi")}})
		ctx, stop := context.WithCancel(t.Context())
		done := make(chan error)
		go func() { done <- m.Run(ctx) }()
		time.Sleep(3*limitRetryInterval + time.Second)
		k.expect(t, "/kubepods", 3072, unlimited, 10*gi)

		check.Must(t, k.with("/kubepods", func(c *fakeCgroup) { c.usage = gi }))
		time.Sleep(limitRetryInterval)
		k.expect(t, "/kubepods", 3072, unlimited, 8*gi)
		stop()
		check.Must(t, <-done)
	})
}

func TestSetMemoryQoS(t *testing.T) {
	k := newKernel(v2Host, "/kube.slice", "/other.slice")
	m := startOn(t, v2Host, k, Options{Systemd: true, Enforce: []Enforcement{KubeReserved}, Kube: Reservation{Cgroup: "/kube"}})
	check.Must(t, m.SetMemoryQoS(t.Context(), "/kube", nodekit.MemoryQoS{Min: 1}))
	check.Must(t, m.SetMemoryQoS(t.Context(), m.QOSPath(v1.PodQOSBurstable), nodekit.MemoryQoS{Low: 2, High: 3}))
	for path, want := range map[string]map[string]string{
		"/kube.slice":                 {"memory.min": "1", "memory.low": "0", "memory.high": "max"},
		m.QOSPath(v1.PodQOSBurstable): {"memory.min": "0", "memory.low": "2", "memory.high": "3"},
	} {
		if got := k.cgroups[path].files; !maps.Equal(got, want) {
			t.Errorf("%s has %v, want %v", path, got, want)
		}
	}
	if m.SetMemoryQoS(t.Context(), "/other.slice", nodekit.MemoryQoS{Min: 1, Low: 1, High: 1}) == nil {
		t.Error("somebody else's cgroup was written to")
	}
	if err := m.SetMemoryQoS(t.Context(), m.PodPath(podOf("gone")), nodekit.MemoryQoS{Min: 1, Low: 1, High: 1}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("for a pod without a cgroup: %v", err)
	}
	m, _ = start(t, v1Host, Options{})
	if err := m.SetMemoryQoS(t.Context(), m.NodePath(), nodekit.MemoryQoS{Min: 1, Low: 1, High: 1}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("on cgroup v1: %v", err)
	}
}

func TestContainersOnlyWritesNothing(t *testing.T) {
	m, k := start(t, v2Host, Options{ContainersOnly: true})
	ctx, pod := t.Context(), podOf("a", sized("cpu=1", "memory=1Gi"))
	m.RestorePod(ctx, nodekit.RestoreArgs{Pod: pod})
	prepare(t, m, pod)
	_, err := m.ListLeftovers(ctx)
	check.Must(t, errors.Join(err, m.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: pod}), m.ShrinkPod(ctx, pod, v1.ResourceCPU),
		m.ReleasePod(ctx, nodekit.EndArgs{UID: "a"}), m.CleanUpPod(ctx, nodekit.EndArgs{UID: "a"})))
	if len(k.cgroups) != 1 || k.writes != 0 || m.PodPath(pod) != "" {
		t.Errorf("%d writes, cgroups %v, and the pod's path is %q", k.writes, k.cgroups, m.PodPath(pod))
	}
	if got := configure(t, m, pod, &pod.Spec.Containers[0]).MemoryLimit; got != gi {
		t.Errorf("the container's limit is %d", got)
	}
}
