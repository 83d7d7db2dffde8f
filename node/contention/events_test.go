package contention

import (
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
)

func TestIntruderEvents(t *testing.T) {
	opts := Options{ExclusiveCPUs: func(pod *v1.Pod, _ *v1.Container) cpuset.CPUSet {
		if pod.Name == "pinned" {
			return cpuset.New(2, 3)
		}
		return cpuset.New()
	}}
	withRig(t, opts, func(_ *testing.T, r *rig) {
		pinned, hog := r.start(newPod("a", "pinned"), "1"), r.start(newPod("a", "hog"), "1")
		secret, other := r.start(newPod("b", "secret"), "1"), r.start(newPod("c", "other"), "1")

		r.hinder(hog, secret, 5*time.Second) // Sharing is no news.
		r.hinder(pinned, hog, 99*time.Millisecond)
		r.pass(interval)
		r.wantEvents()

		r.hinder(pinned, secret, 3*time.Second)
		r.hinder(pinned, other, 2*time.Second)
		r.hinder(pinned, hog, time.Second)
		r.pass(interval)
		r.wantEvents("pinned ExclusiveCPUContended: Container main waited 6s in 10s for its exclusive CPUs (2-3), which ran a pod of another namespace and pod hog")

		for range 5 * time.Minute / interval {
			r.wantEvents()
			r.hinder(pinned, hog, time.Second)
			r.pass(interval)
		}
		r.wantEvents("pinned ExclusiveCPUContended: Container main waited 1s in 10s for its exclusive CPUs (2-3), which ran pod hog")
	})
}

func TestDelayFromBeforeCPUsWereExclusiveIsNoIntrusion(t *testing.T) {
	var pinned atomic.Bool
	opts := Options{ExclusiveCPUs: func(*v1.Pod, *v1.Container) cpuset.CPUSet {
		if pinned.Load() {
			return cpuset.New(2)
		}
		return cpuset.New()
	}}
	withRig(t, opts, func(_ *testing.T, r *rig) {
		pod, hog := r.start(newPod("a", "p"), "1"), r.start(newPod("a", "hog"), "1")
		r.pass(interval)
		r.hinder(pod, hog, 5*time.Second)
		pinned.Store(true)
		r.pass(interval)
		r.wantEvents()
		r.hinder(pod, hog, time.Second)
		r.pass(interval)
		r.wantEvents("p ExclusiveCPUContended: Container main waited 1s in 10s for its exclusive CPUs (2), which ran pod hog")
	})
}

func TestFatalKillCountsOnce(t *testing.T) {
	for name, before := range map[string]func(*rig, *v1.Pod){
		"never seen running": func(*rig, *v1.Pod) {},
		"only in the status": func(r *rig, pod *v1.Pod) { r.start(pod, "1") },
		"in the cgroup too":  func(r *rig, pod *v1.Pod) { r.setKills(r.start(pod, "1"), "1", 1) },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, Options{}, func(t *testing.T, r *rig) {
				pod := newPod("a", "p")
				before(r, pod)
				end := oomKilled("1", time.Now())
				r.set(pod, v1.PodRunning, v1.ContainerStatus{Name: "main", State: end})
				next := running("2", time.Now())
				next.LastTerminationState = end
				r.set(pod, v1.PodRunning, next)
				r.pass(time.Hour)
				if s, _ := r.stats(pod); s.OOMKills != 1 {
					t.Errorf("%d kills", s.OOMKills)
				}
			})
		})
	}
}

func TestKillsBeforeTheMonitorCount(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		pod, earlier := newPod("a", "p"), time.Now().Add(-time.Minute)
		r.setKills(pod, "2", 4)
		status := running("2", earlier)
		status.LastTerminationState = oomKilled("1", earlier)
		r.set(pod, v1.PodRunning, status)
		r.pass(interval)
		r.setKills(pod, "2", 5)
		r.pass(interval)
		r.wantEvents() // They are package oom's to report.
		if s, _ := r.stats(pod); s.OOMKills != 6 {
			t.Errorf("%d kills", s.OOMKills)
		}
	})
}

// A status may lose sight of a container that runs on, as while its runtime restarts.
func TestInstanceThatIsSeenAgainCountsOnce(t *testing.T) {
	for _, age := range []time.Duration{0, time.Hour} {
		withRig(t, Options{}, func(t *testing.T, r *rig) {
			pod, status := newPod("a", "p"), running("1", time.Now().Add(-age))
			r.setKills(pod, "1", 0)
			r.set(pod, v1.PodRunning, status)
			for kills := 1; kills <= 3; kills++ {
				r.setKills(pod, "1", kills)
				write(t, r.dir(pod, "1")+"/memory.pressure", "some total=70\nfull total=50\n")
				r.set(pod, v1.PodRunning, v1.ContainerStatus{Name: "main"})
				r.set(pod, v1.PodRunning, status)
				r.pass(10 * time.Minute)
			}
			if s, _ := r.stats(pod); s.OOMKills != 3 || s.MemoryStall != 70*time.Microsecond || s.FullMemoryStall != 50*time.Microsecond {
				t.Errorf("got %+v", s)
			}
		})
	}
}
