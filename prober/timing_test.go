package prober_test

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

// kubernetes#132793
func TestFirstAttemptComesWhenTheDelayEnds(t *testing.T) {
	for name, c := range map[string]struct{ age, want time.Duration }{
		"just started":           {0, 5 * s},
		"seen late":              {2 * s, 3 * s},
		"seen after the delay":   {time.Hour, 0},
		"runtime clock is ahead": {-time.Hour, 5 * s},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t)
				target := running("a", v1.Container{StartupProbe: scripted("up", v1.Probe{InitialDelaySeconds: 5, PeriodSeconds: 300})})
				target.State.Containers[0].StartedAt = time.Now().Add(-c.age)
				r.Update(target)
				r.until(time.Hour)
				equal(t, "attempts", r.tried("up"), times(c.want))
				equal(t, "changes", r.announced(), times(c.want))
			})
		})
	}
}

func TestUnsetFieldsHaveTheAPIDefaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", hang)
		r.Update(running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{PeriodSeconds: -1})}))
		r.until(time.Hour)
		equal(t, "attempts", r.tried("live"), times(0, 10*s, 20*s, 30*s))
		equal(t, "changes", r.announced(), times(31*s))
	})
}

func TestRepeatedUpdatesLeaveTheScheduleAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", fail)
		target := running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{InitialDelaySeconds: 2})})
		for at := time.Duration(0); at < time.Minute; at += 700 * ms {
			r.until(at)
			target.Pod = target.Pod.DeepCopy()
			r.Update(target)
		}
		equal(t, "attempts", r.tried("live"), times(2*s, 12*s, 22*s, 32*s))
	})
}

func TestRepeatedUpdateAllocatesNothing(t *testing.T) {
	m, _ := start(t, prober.Options{})
	target := running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{InitialDelaySeconds: 3600})})
	target.Published = &v1.PodStatus{}
	m.Update(target)
	equal(t, "allocations", testing.AllocsPerRun(100, func() { m.Update(target); m.Verdicts(uid) }), 0)
}

func TestOverrunIsFollowedByOneAttemptAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", hang, fail)
		r.Update(running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{PeriodSeconds: 2, TimeoutSeconds: 7, FailureThreshold: 4})}))
		r.until(time.Minute)
		equal(t, "attempts", r.tried("live"), times(0, 7*s, 8*s, 10*s))
	})
}

func TestReadinessIsRetriedQuicklyAndQuietly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("ready", fail, fail, fault, fault, fault, pass)
		r.Update(running("a", v1.Container{ReadinessProbe: scripted("ready", v1.Probe{InitialDelaySeconds: 1, FailureThreshold: 2})}))
		r.until(9 * s)
		equal(t, "attempts", r.tried("ready"), times(s, 1100*ms, 1250*ms, 1250*ms, 1250*ms, 1475*ms))
		equal(t, "changes", r.announced(), times(1475*ms))
		equal(t, "events", r.recorded(), []string{"spec.containers{main} Warning Unhealthy: Readiness probe failed: unwell"})
	})
}

func TestQuickRetriesBackOffToThePeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("ready", fail)
		r.Update(running("a", v1.Container{ReadinessProbe: scripted("ready", v1.Probe{})}))
		r.until(60 * s)
		all := r.tried("ready")
		equal(t, "last attempts", all[len(all)-4:], times(30*s, 40*s, 50*s, 60*s))
		equal(t, "events", len(r.recorded()), 7)
		equal(t, "changes", r.announced(), times(20*s))
	})
}

func TestQuickRetriesEndOnceReady(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("ready", pass, fail)
		r.Update(running("a", v1.Container{ReadinessProbe: scripted("ready", v1.Probe{FailureThreshold: 1})}))
		r.until(30 * s)
		equal(t, "attempts", r.tried("ready"), times(0, 10*s, 20*s, 30*s))
	})
}

func TestQuickRetriesDoNotShortenTheSuccessThreshold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("ready", fail, pass)
		r.Update(running("a", v1.Container{ReadinessProbe: scripted("ready", v1.Probe{SuccessThreshold: 3})}))
		r.until(25 * s)
		equal(t, "attempts", r.tried("ready"), times(0, 100*ms, 10100*ms, 20100*ms))
		equal(t, "changes", r.announced(), times(20100*ms))
	})
}

func TestSteadyProbesShareAFewSpreadSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		dials := map[time.Duration]int{}
		began := time.Now()
		r := newRig(t, func(o *prober.Options) {
			o.Dial = func(context.Context, string, string) (net.Conn, error) {
				mu.Lock()
				defer mu.Unlock()
				if since := time.Since(began); since >= 60*s && since < 70*s {
					dials[since-60*s]++
				}
				conn, _ := net.Pipe()
				return conn, nil
			}
		})
		probe := &v1.Probe{ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(80)}}}
		// The pods that come and go first must leave their seats.
		for i := range 300 {
			target := running("a", v1.Container{LivenessProbe: probe, ReadinessProbe: probe})
			target.Pod.UID = types.UID(fmt.Sprint(i))
			r.Update(target)
			r.until(time.Duration(i) * 137 * ms)
			if i < 190 {
				r.Remove(target.Pod.UID)
			}
		}
		r.until(70 * s)
		mu.Lock()
		defer mu.Unlock()
		equal(t, "dials in one period", dials, map[time.Duration]int{0: 64, 5 * s: 64, 2500 * ms: 64, 7500 * ms: 28})
	})
}

func TestRestartedAgentDoesNotStartEveryCommandAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		for i := range 8 {
			target := running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{PeriodSeconds: 8})})
			target.Pod.UID, target.Published = types.UID(fmt.Sprint(i)), published("a", true, true)
			r.Update(target)
		}
		r.until(8 * s)
		equal(t, "attempts", r.tried("live"), times(s, 2*s, 3*s, 4*s, 5*s, 6*s, 7*s, 8*s))
	})
}

func TestHungProbeDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", hang)
		r.Update(running("a", v1.Container{
			LivenessProbe:  scripted("live", v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 3600}),
			ReadinessProbe: scripted("ready", v1.Probe{PeriodSeconds: 1}),
		}))
		r.until(3 * s)
		equal(t, "readiness attempts", r.tried("ready"), times(0, s, 2*s, 3*s))
		equal(t, "liveness attempts", r.tried("live"), times(0))
	})
}

func TestSlowConsumerBlocksNoWorkerAndMissesNoFinalVerdict(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r *rig
		var mu sync.Mutex
		seen, calls := map[types.UID]nodekit.Verdict{}, 0
		resume := make(chan struct{})
		r = newRig(t, func(o *prober.Options) {
			o.OnChange = func(uid types.UID) {
				mu.Lock()
				seen[uid] = r.Verdicts(uid)[id("a")].Readiness
				calls++
				mu.Unlock()
				<-resume
			}
		})
		for _, name := range []string{"one", "two"} {
			r.script(name, pass, fail, pass, fail, pass, fail)
			target := running("a", v1.Container{ReadinessProbe: scripted(name, v1.Probe{PeriodSeconds: 1, FailureThreshold: 1})})
			target.Pod.UID = types.UID(name)
			r.Update(target)
			synctest.Wait()
		}
		r.until(10 * s)
		equal(t, "attempts while the consumer blocks", len(r.tried("one")), 11)
		close(resume)
		synctest.Wait()
		mu.Lock()
		defer mu.Unlock()
		equal(t, "last verdicts seen", slices.Collect(maps.Values(seen)), []nodekit.Verdict{nodekit.Failing, nodekit.Failing})
		equal(t, "calls", calls, 3)
	})
}

func TestFailureAfterASuccessIsNeverTooEarlyToCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.until(3 * s) // The first slot is then less than a period away.
		r.script("live", pass, fail, pass)
		r.Update(running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{FailureThreshold: 1})}))
		r.until(time.Minute)
		equal(t, "attempts", r.tried("live"), times(3*s, 13*s))
	})
}
