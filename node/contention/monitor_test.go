package contention

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestNewErrors(t *testing.T) {
	mount := t.TempDir()
	if _, err := New(Options{CgroupMount: mount}); !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), "cgroup v2 tree is mounted at "+mount) {
		t.Errorf("without cgroups: %v", err)
	}
	if _, err := New(Options{Interval: -1}); err == nil || errors.Is(err, ErrUnavailable) {
		t.Errorf("with a negative interval: %v", err)
	}
}

func TestTotalsLastThroughARestart(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		victim, hog := r.start(newPod("a", "victim"), "1"), r.start(newPod("a", "hog"), "h")
		r.hinder(victim, hog, 3*time.Second)
		write(t, r.dir(victim, "1")+"/memory.pressure", "some avg10=1.00 avg60=0.00 avg300=0.00 total=70\nfull avg10=0.00 total=50\n")
		r.pass(interval)
		check.Must(t, os.Remove(r.dir(victim, "1")+"/memory.pressure"))
		r.start(victim, "2")
		r.hinder(victim, hog, time.Second)

		s, _ := r.stats(victim)
		if s.Neighbours != (Cost{4 * time.Second, 2}) || s.Waits.Count() != 2 || s.MemoryStall != 70*time.Microsecond || s.FullMemoryStall != 50*time.Microsecond {
			t.Errorf("got %+v", s)
		}
		r.pass(interval)
		r.wantTables(4, 2, 1)
	})
}

func TestTablesAreCleaned(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		job, hog := r.start(newPod("a", "job"), "j"), r.start(newPod("a", "hog"), "h")
		r.hinder(job, hog, time.Second)
		r.hinder(hog, job, time.Second)
		r.set(job, v1.PodSucceeded, v1.ContainerStatus{Name: "main"})
		r.pass(interval)
		r.wantTables(2, 1, 1)
		if _, ok := r.stats(job); !ok {
			t.Error("a finished pod went before a scrape could see it")
		}
		r.pass(endedPodRetention)
		if _, ok := r.stats(job); ok {
			t.Error("a finished pod stays")
		}

		r.remove(job)
		r.remove(hog)
		r.remove(newPod("a", "unknown"))
		r.pass(interval)
		r.wantTables(0, 0, 0)
	})
}

func TestTrackingIsRetried(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		late := newPod("a", "late")
		r.set(late, v1.PodRunning, running("1", time.Now()))
		r.fake.full = true
		refused := r.start(newPod("a", "refused"), "1")
		if all, err := r.Stats(); len(all) > 0 || err != nil {
			t.Errorf("what is not measured has the stats %v, %v", all, err)
		}
		r.mu.Lock()
		r.fake.full = false
		r.mu.Unlock()
		check.Must(t, os.MkdirAll(r.dir(late, "1"), 0o755))
		r.pass(interval)
		for _, pod := range []*v1.Pod{late, refused} {
			if _, ok := r.stats(pod); !ok {
				t.Errorf("%s is not measured", pod.Name)
			}
		}
	})
}

func TestMissingCgroupIsToldOnce(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		r.set(newPod("a", "vm"), v1.PodRunning, running("1", time.Now()))
		for i, want := range []bool{false, true, false} {
			if err := r.check(); (err != nil) != want || want && !strings.Contains(err.Error(), `["main"] of a/vm have no cgroup`) {
				t.Errorf("check %d: %v", i, err)
			}
		}
	})
}

func TestMirrorPodHasTheStaticPodsCgroup(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		static, mirror := newPod("a", "static"), newPod("a", "mirror")
		mirror.Annotations = map[string]string{v1.MirrorPodAnnotationKey: string(static.UID)}
		check.Must(t, os.MkdirAll(r.dir(static, "1"), 0o755))
		r.set(mirror, v1.PodRunning, running("1", time.Now()))
		r.wantTables(2, 1, 0)
	})
}

func TestAfterRun(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		pod := r.start(newPod("a", "p"), "1")
		r.stop()
		r.start(pod, "2")
		if _, ok := r.stats(pod); ok || !r.fake.closed {
			t.Errorf("there are stats (%v), or the kernel was left open", ok)
		}
		if len(r.pending) > 0 {
			t.Error("pods pile up with nothing to take them")
		}
		if err := r.Run(t.Context()); err == nil {
			t.Error("it ran twice")
		}
	})
}
