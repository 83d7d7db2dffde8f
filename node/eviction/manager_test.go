package eviction

import (
	"context"
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
)

const second = time.Second

func TestEachSignalEvictsItsOwnHog(t *testing.T) {
	for _, c := range []struct {
		signal            Signal
		victim, condition string
	}{
		{MemoryAvailable, "memory", "MemoryPressure"}, {PIDAvailable, "pids", "PIDPressure"},
		{NodeFSAvailable, "ephemeral-storage", "DiskPressure"}, {ImageFSAvailable, "ephemeral-storage", "DiskPressure"},
		{NodeFSInodesFree, "inodes", "DiskPressure"}, {ImageFSInodesFree, "inodes", "DiskPressure"},
	} {
		simulate(t, func(t *testing.T, r *rig) {
			r.add(newPod("memory"), load{898, 1, 1, 1})
			r.add(newPod("ephemeral-storage"), load{1, 898, 1, 1})
			r.add(newPod("inodes"), load{1, 1, 898, 1})
			r.add(newPod("pids"), load{1, 1, 1, 898})
			r.run(Options{Thresholds: []Threshold{{Signal: c.signal, Level: Level{Fraction: 0.1}}}, TransitionPeriod: time.Minute})
			r.until(time.Hour)
			r.wantEnds(c.victim + " at 0s, 1s")
			equal(t, "termination", r.last, nodekit.Termination{
				Reason: "Evicted", Grace: second, Disruption: true,
				Message: "The node was low on resource: " + c.victim + ". Threshold quantity: 100, available: 99. The pod was using 898, and its request is 0.",
			})
			equal(t, "conditions", r.changes, []string{c.condition + "=true at 0s", c.condition + "=false at 1m1s"})
			equal(t, "events", r.events, []string{"EvictionThresholdMet", "Evicted"})

			registry := prometheus.NewPedanticRegistry()
			registry.MustRegister(r.Manager)
			families, err := registry.Gather()
			equal(t, "gathering", err, nil)
			age, metric := families[0].Metric[0], families[1].Metric[0]
			equal(t, "ages of figures", []any{age.Label[0].GetValue(), age.Histogram.GetSampleCount()}, []any{string(c.signal), uint64(1)})
			equal(t, "metric", []any{metric.Label[0].GetValue(), metric.Counter.GetValue()}, []any{string(c.signal), 1.0})
		})
	}
}

func TestFirstMeasurementIsReportedOnce(t *testing.T) {
	for signal, condition := range map[Signal]string{MemoryAvailable: "MemoryPressure", PIDAvailable: "PIDPressure", NodeFSAvailable: "DiskPressure"} {
		simulate(t, func(t *testing.T, r *rig) {
			r.blind = true
			r.run(Options{Thresholds: []Threshold{hard(signal, 100)}})
			r.until(15 * second)
			r.with(func() { r.blind = false })
			r.until(time.Hour)
			equal(t, "conditions", r.changes, []string{condition + "=false at 20s"})
		})
	}
}

func TestOneAtATimeUntilMinReclaim(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.set("", load{memory: 700})
		for i, name := range []string{"d", "c", "b", "a"} {
			r.add(newPod(name, priority(int32(-i))), load{memory: 50})
		}
		threshold := hard(MemoryAvailable, 100)
		threshold.MinReclaim.Amount = 100
		r.run(Options{Thresholds: []Threshold{threshold}})
		r.until(5 * second)
		equal(t, "conditions exactly at the threshold", r.changes, []string{"MemoryPressure=false at 0s"})
		r.set("", load{memory: 701})
		r.until(time.Hour)
		r.wantEnds("a at 10s, 1s", "b at 11s, 1s", "c at 12s, 1s")
	})
}

func TestStuckPodIsPassedOverAndCriticalOnesStay(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.stuck = "stuck"
		r.add(newPod("stuck"), load{memory: 200})
		r.add(newPod("next"), load{memory: 1})
		r.add(newPod("critical", priority(2_000_000_000)), load{memory: 300})
		r.store.Put(nodekit.SourceFile, newPod("static"))
		r.add(newPod("static"), load{memory: 450})
		r.run(Options{Thresholds: []Threshold{hard(MemoryAvailable, 100)}})
		r.until(time.Hour)
		r.wantEnds("stuck at 0s, 1s", "next at 31s, 1s")
	})
}

func TestSoftThresholdNeedsAnUnbrokenGracePeriod(t *testing.T) {
	for limit, want := range map[time.Duration]string{0: "1s", 20 * second: "20s", time.Hour: "30s", -1: "30s"} {
		simulate(t, func(t *testing.T, r *rig) {
			r.add(newPod("a"), load{memory: 600})
			r.run(Options{Thresholds: []Threshold{soft(MemoryAvailable, 500, time.Minute)}, MaxPodGracePeriod: limit})
			equal(t, "conditions", r.changes, []string{"MemoryPressure=true at 0s"})
			r.until(45 * second)
			r.set("a", load{})
			r.until(55 * second)
			r.set("a", load{memory: 600})
			r.until(time.Hour)
			r.wantEnds("a at 2m0s, " + want)
		})
	}
}

// kubernetes#123872
func TestHardThresholdDoesNotWaitForASoftEviction(t *testing.T) {
	for grower, want := range map[string]string{"slow": "slow at 1m10s, 1s", "other": "other at 1m10s, 1s"} {
		simulate(t, func(_ *testing.T, r *rig) {
			r.add(newPod("slow", func(p *v1.Pod) { p.Spec.TerminationGracePeriodSeconds = new(int64(math.MaxInt64)) }), load{memory: 300})
			r.add(newPod("other"), load{memory: 299})
			r.run(Options{
				Thresholds:        []Threshold{soft(MemoryAvailable, 500, 10*second), hard(MemoryAvailable, 100)},
				MaxPodGracePeriod: 10 * time.Minute,
			})
			r.until(65 * second)
			r.wantEnds("slow at 10s, 10m0s")
			r.add(newPod(grower), load{memory: 650})
			r.until(time.Hour)
			r.wantEnds("slow at 10s, 10m0s", want)
		})
	}
}

func TestMemoryDoesNotWaitForTheRuntime(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.storageDelay = time.Hour
		r.run(Options{Thresholds: []Threshold{hard(ImageFSAvailable, 100), hard(MemoryAvailable, 100)}})
		r.add(newPod("a"), load{memory: 950})
		r.until(time.Minute)
		r.wantEnds("a at 10s, 1s")
	})
}

func TestFiguresFromBeforeAnEvictionCostNoOtherPod(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.walkDelay = 8 * second // The hog goes while the pods are being measured.
		r.add(newPod("bystander"), load{disk: 1})
		r.add(newPod("hog"), load{disk: 950})
		r.run(Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100), hard(MemoryAvailable, 100)}})
		r.set("hog", load{disk: 950, memory: 950})
		r.until(time.Hour)
		r.wantEnds("hog at 10s, 1s")
	})
}

func TestPodThatIsAdoptedFirstIsNoScapegoat(t *testing.T) {
	for adopted, want := range map[bool]string{true: "hog at 10s, 1s", false: "bystander at 10s, 1s"} {
		for _, signal := range []Signal{MemoryAvailable, NodeFSAvailable} {
			simulate(t, func(_ *testing.T, r *rig) {
				r.add(newPod("bystander"), load{memory: 1, disk: 1})
				r.store.Put(nodekit.SourceAPI, newPod("hog", func(p *v1.Pod) { p.Status.StartTime = new(metav1.Now()) }))
				r.set("hog", load{memory: 950, disk: 950})
				r.run(Options{Thresholds: []Threshold{hard(signal, 100)}})
				if adopted {
					r.store.SetStatus("hog", &v1.PodStatus{Phase: v1.PodRunning})
				}
				r.until(time.Hour)
				r.wantEnds(want)
			})
		}
	}
}

func TestDeadContainersCostNoOtherPod(t *testing.T) {
	for name, c := range map[string]struct {
		writer    *v1.Pod
		finished  bool
		measured  time.Duration // when the runtime first sees the files
		evictions []string
	}{
		"a finished job":               {newPod("writer"), true, 0, nil},
		"a crash loop":                 {newPod("writer"), false, 0, []string{"writer at 0s, 1s"}},
		"a crash loop, measured late":  {newPod("writer"), false, 9 * second, []string{"writer at 9s, 1s"}},
		"a crash loop, never measured": {newPod("writer"), false, 24 * time.Hour, nil},
		"a crash loop of high rank":    {newPod("writer", priority(1000)), false, 0, nil},
		"a critical crash loop":        {newPod("writer", priority(2_000_000_000)), false, 0, nil},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(_ *testing.T, r *rig) {
				r.add(newPod("bystander"), load{disk: 1})
				r.add(c.writer, load{})
				r.dead = &deadContainer{pod: "writer", finished: c.finished, measuredAt: r.start.Add(c.measured)}
				r.set(deadLoad, load{disk: 950})
				r.run(Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100)}, Containers: r})
				r.until(time.Hour)
				r.wantEnds(c.evictions...)
				equal(t, "the dead container", r.dead == nil, true)
			})
		})
	}
}

func TestEarlierInstanceDoesNotBreakALimit(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		r.add(newPod("a", storageLimit(100)), load{disk: 60})
		r.dead = &deadContainer{pod: "a", finished: true}
		r.set(deadLoad, load{disk: 60})
		r.run(Options{Containers: r})
		r.until(time.Hour)
		r.wantEnds()
		equal(t, "the dead container", r.dead == nil, true)
	})
}

func TestNoFiguresNoEviction(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.blind = true
		r.add(newPod("a"), load{999, 999, 999, 999})
		r.run(Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100), hard(MemoryAvailable, 100), hard(PIDAvailable, 100)}})
		r.until(time.Hour)
		r.wantEnds()
		equal(t, "conditions", r.changes, nil)
	})
}

func TestReclaimComesFirst(t *testing.T) {
	for _, c := range []struct {
		podUses     uint64
		steps, ends []string
	}{
		{750, nil, nil},
		{850, []string{"images"}, nil},
		{901, []string{"images"}, []string{"a at 5s, 1s"}},
	} {
		simulate(t, func(t *testing.T, r *rig) {
			r.add(newPod("a"), load{disk: c.podUses})
			r.dead = &deadContainer{finished: true, pod: "a", measuredAt: r.start.Add(time.Hour)}
			r.set(deadLoad, load{disk: 901 - c.podUses - min(901-c.podUses, 51)})
			r.set("images", load{disk: min(901-c.podUses, 51)})
			var steps []string
			r.run(Options{
				Thresholds: []Threshold{hard(NodeFSAvailable, 100)},
				Containers: r,
				RemoveImages: func(context.Context) (uint64, error) {
					steps = append(steps, "images")
					r.set("images", load{})
					return 0, errors.New("one image could not be removed")
				},
			})
			r.until(time.Hour)
			equal(t, "steps", steps, c.steps)
			r.wantEnds(c.ends...)
		})
	}
}

func TestLimitsComeBeforeThresholds(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.add(newPod("a", storageLimit(100)), load{disk: 101})
		r.add(newPod("b", storageLimit(100)), load{disk: 101})
		r.add(newPod("exact", storageLimit(100)), load{disk: 100})
		r.add(newPod("large"), load{disk: 600})
		r.run(Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100)}})
		r.until(time.Hour)
		slices.Sort(r.ends)
		r.wantEnds("a at 0s, 1s", "b at 0s, 1s")
		equal(t, "disruption", r.last.Disruption, false)
	})
	simulate(t, func(_ *testing.T, r *rig) {
		r.add(newPod("a", storageLimit(100)), load{disk: 101})
		r.run(Options{IgnoreStorageLimits: true})
		r.wantEnds()
	})
}

func TestCostWhileAllIsWell(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.walkDelay = second
		r.add(newPod("plain"), load{1, 1, 1, 1})
		r.add(newPod("limited", storageLimit(100)), load{1, 1, 1, 1})
		r.run(Options{Thresholds: []Threshold{hard(MemoryAvailable, 100), hard(NodeFSAvailable, 100)}})
		r.until(595 * second)
		equal(t, "measurements of the node", r.nodeCalls, 60)
		equal(t, "measurements of pods, where one is slow", r.podCalls, 10)
	})
}

type notifierFunc func(context.Context, int64) error

func (f notifierFunc) WaitForShortage(ctx context.Context, headroom int64) error {
	return f(ctx, headroom)
}

func TestNotificationActsAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.add(newPod("a"), load{memory: 600})
		shortage := make(chan int64)
		r.run(Options{
			Thresholds: []Threshold{soft(MemoryAvailable, 500, time.Hour), hard(MemoryAvailable, 100)},
			Notifier: notifierFunc(func(ctx context.Context, headroom int64) error {
				select {
				case shortage <- headroom:
				case <-ctx.Done():
				}
				return ctx.Err()
			}),
		})
		r.until(13 * second)
		r.set("a", load{memory: 901})
		equal(t, "headroom", <-shortage, 300)
		r.until(time.Minute)
		r.wantEnds("a at 13s, 1s")
	})
}

func TestNoisyOrBrokenNotifierCostsLittle(t *testing.T) {
	for err, want := range map[error]int{nil: 120, errors.New("unsupported"): 6} {
		simulate(t, func(t *testing.T, r *rig) {
			r.run(Options{
				Thresholds: []Threshold{hard(MemoryAvailable, 100)},
				Notifier:   notifierFunc(func(context.Context, int64) error { return err }),
			})
			r.until(time.Minute - 1)
			equal(t, "measurements in a minute", r.nodeCalls, want)
		})
	}
}

func TestAdmission(t *testing.T) {
	tolerates := func(t v1.Toleration) podOption { return func(p *v1.Pod) { p.Spec.Tolerations = []v1.Toleration{t} } }
	pods := []*v1.Pod{
		newPod("besteffort"),
		newPod("unrelated", tolerates(v1.Toleration{Operator: "Exists", Effect: "NoExecute"})),
		newPod("tolerant", tolerates(v1.Toleration{Key: v1.TaintNodeMemoryPressure, Effect: "NoSchedule"})),
		newPod("burstable", requests(v1.ResourceCPU, 1)),
		newPod("critical", priority(2_000_000_000)),
		newPod("static", func(p *v1.Pod) { p.Annotations = map[string]string{nodekit.SourceAnnotation: "file"} }),
	}
	for system, refused := range map[load]int{{}: 0, {memory: 950}: 2, {disk: 950}: 4, {pids: 950}: 4, {memory: 950, pids: 950}: 4} {
		simulate(t, func(t *testing.T, r *rig) {
			r.set("", system)
			r.run(Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100), hard(MemoryAvailable, 100), hard(PIDAvailable, 100)}})
			for i, pod := range pods {
				err := r.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: pod})
				if refusal, ok := errors.AsType[*nodekit.RefusalError](err); ok != (i < refused) || ok && refusal.Reason != "Evicted" {
					t.Errorf("under %+v, %s gets %v", system, pod.Name, err)
				}
			}
		})
	}
}

func TestNewRefusesBadThresholds(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		for _, threshold := range []Threshold{
			hard("memory.free", 1), hard(MemoryAvailable, -1), soft(MemoryAvailable, 1, -1),
			{Signal: MemoryAvailable, Level: Level{Fraction: 10}}, {Signal: MemoryAvailable, MinReclaim: Level{Fraction: float32(math.NaN())}},
		} {
			if _, err := New("node", r.store, r, r, Options{Thresholds: []Threshold{threshold}}); err == nil {
				t.Errorf("accepted %+v", threshold)
			}
		}
	})
}
