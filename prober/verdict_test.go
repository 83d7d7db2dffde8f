package prober_test

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

func allThree() v1.Container {
	return v1.Container{
		StartupProbe:   scripted("up", v1.Probe{}),
		LivenessProbe:  scripted("live", v1.Probe{}),
		ReadinessProbe: scripted("ready", v1.Probe{}),
	}
}

func published(instance string, started, ready bool) *v1.PodStatus {
	return &v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{{Name: "main", ContainerID: id(instance).String(), Started: &started, Ready: ready}}}
}

// kubernetes#53530
func TestEveryNewContainerGetsAllItsAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", fail)
		c := v1.Container{LivenessProbe: scripted("live", v1.Probe{PeriodSeconds: 1, FailureThreshold: 5})}
		r.Update(running("crashed", c))
		r.until(2500 * ms)
		r.Update(running("a", c))
		r.until(10 * s)
		equal(t, "verdicts", r.Verdicts(uid), nodekit.Verdicts{id("a"): {Liveness: nodekit.Failing}})
		r.Update(running("b", c))
		equal(t, "verdicts after a restart", r.Verdicts(uid), nil)
		r.until(20 * s)
		equal(t, "attempts", r.tried("live"), times(0, s, 2*s, 2500*ms, 3500*ms, 4500*ms, 5500*ms, 6500*ms, 7500*ms, 10*s, 11*s, 12*s, 13*s, 14*s, 15*s))
		equal(t, "changes", r.announced(), times(7500*ms, 15*s))
	})
}

func TestTryingEarlyNeverKillsEarly(t *testing.T) {
	for _, c := range []struct {
		probe v1.Probe
		want  time.Duration
	}{
		{v1.Probe{}, 30 * s},
		{v1.Probe{FailureThreshold: 1}, 10 * s},
		{v1.Probe{InitialDelaySeconds: 7, PeriodSeconds: 2, FailureThreshold: 2}, 11 * s},
	} {
		probe := scripted("probe", c.probe)
		for _, container := range []v1.Container{{LivenessProbe: probe}, {StartupProbe: probe}} {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t)
				r.script("probe", fail)
				r.Update(running("a", container))
				r.until(time.Hour)
				equal(t, "changes", r.announced(), times(c.want))
			})
		}
	}
}

func TestRestartUnderTheSameIDStartsAfresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", fail)
		c := v1.Container{LivenessProbe: scripted("live", v1.Probe{})}
		r.Update(running("a", c))
		r.until(time.Minute)
		r.Update(running("a", c))
		equal(t, "verdict", r.verdicts("a").Liveness, nodekit.Undecided)
		r.until(time.Hour)
		equal(t, "changes", r.announced(), times(30*s, 90*s))
	})
}

func TestHostNetworkPodNeedsNoIP(t *testing.T) {
	for hostIP, want := range map[string]string{"": "127.0.0.1:80", "192.0.2.1": "192.0.2.1:80"} {
		synctest.Test(t, func(t *testing.T) {
			dialed := make(chan string, 1)
			r := newRig(t, func(o *prober.Options) {
				o.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
					dialed <- address
					return nil, net.ErrClosed
				}
			})
			target := running("a", v1.Container{LivenessProbe: &v1.Probe{ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(80)}}}})
			target.Pod.Spec.HostNetwork, target.Pod.Status.HostIP, target.State.IPs = true, hostIP, nil
			r.Update(target)
			equal(t, "address", <-dialed, want)
		})
	}
}

func TestPodsWithoutUIDsAreNotMerged(t *testing.T) {
	m, _ := start(t, prober.Options{})
	first, second := running("a", allThree()), running("b", allThree())
	first.Pod.UID, second.Pod.UID = "", ""
	second.Pod.Name = "other"
	if err := m.Update(first); err != nil {
		t.Errorf("one pod alone needs no UID, but got %v", err)
	}
	if err := m.Update(second); err == nil || !strings.Contains(err.Error(), "default/web and default/other each need a metadata.uid") {
		t.Errorf("got %v", err)
	}
}

// kubernetes#92464
func TestExecTimeoutIsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", hang)
		r.Update(running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{TimeoutSeconds: 2, FailureThreshold: 1})}))
		r.until(time.Minute)
		equal(t, "attempts", r.tried("live"), times(0, 10*s))
		equal(t, "verdict", r.verdicts("a").Liveness, nodekit.Failing)
		equal(t, "events", slices.Compact(r.recorded()), []string{`spec.containers{main} Warning Unhealthy: Liveness probe failed: command timed out: "live" timed out after 2s`})
	})
}

func TestErrorsAreRetriedAndNeverCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", fail, fault, fault, fault, fault, fail)
		r.Update(running("a", v1.Container{LivenessProbe: scripted("live", v1.Probe{FailureThreshold: 2})}))
		r.until(time.Minute)
		equal(t, "attempts", r.tried("live"), times(0, 10*s, 10*s, 10*s, 20*s, 20*s))
		equal(t, "changes", r.announced(), times(20*s))
		equal(t, "second event", r.recorded()[1], "spec.containers{main} Warning Unhealthy: Liveness probe errored: runtime fault")
	})
}

// kubernetes#139283
func TestEventNamesTheMissingPort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		target := running("a", v1.Container{LivenessProbe: &v1.Probe{
			ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("admin")}}, FailureThreshold: 1,
		}})
		target.Pod.Spec.Containers = append(target.Pod.Spec.Containers, v1.Container{Name: "other", Ports: []v1.ContainerPort{{Name: "admin", ContainerPort: 80}}})
		r.Update(target)
		r.until(s)
		equal(t, "events", r.recorded(), []string{`spec.containers{main} Warning Unhealthy: Liveness probe errored: container "main" has no port named "admin"`})
		equal(t, "verdicts", r.Verdicts(uid), nil)
	})
}

func TestLivenessAndReadinessWaitForStartup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("up", fail, fail, pass)
		c := allThree()
		c.LivenessProbe.InitialDelaySeconds = 25
		r.Update(running("a", c))
		r.until(time.Minute)
		equal(t, "startup attempts", r.tried("up"), times(0, 10*s, 20*s))
		equal(t, "first readiness attempt", r.tried("ready")[0], 20*s)
		equal(t, "first liveness attempt", r.tried("live")[0], 25*s)
		equal(t, "verdicts", r.verdicts("a"), nodekit.ContainerVerdicts{Startup: nodekit.Passing, Liveness: nodekit.Passing, Readiness: nodekit.Passing})
	})
}

func TestFailedStartupEndsAllProbingAndOutlastsTheExit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("up", fail, fail, fail, fail, pass)
		r.Update(running("a", allThree()))
		r.until(time.Minute)
		equal(t, "attempts", slices.Concat(r.tried("up"), r.tried("live"), r.tried("ready")), times(0, 10*s, 20*s, 30*s))
		exited := running("a", allThree())
		exited.State.Containers[0].Phase = nodekit.ContainerExited
		r.Update(exited)
		equal(t, "verdicts", r.verdicts("a"), nodekit.ContainerVerdicts{Startup: nodekit.Failing})
	})
}

// kubernetes#140881
func TestReadinessGoesOnWhileTerminating(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		target := running("a", allThree())
		r.Update(target)
		r.until(s)
		r.script("live", fail)
		r.script("ready", fail)
		target.Terminating = true
		r.Update(target)
		r.until(time.Minute)
		equal(t, "verdicts", r.verdicts("a"), nodekit.ContainerVerdicts{Startup: nodekit.Passing, Liveness: nodekit.Passing, Readiness: nodekit.Failing})
		equal(t, "liveness attempts", r.tried("live"), times(0))
	})
}

func TestAttemptUnderWayIsDroppedWithItsContainer(t *testing.T) {
	for name, end := range map[string]func(*rig, prober.Target){
		"exited": func(r *rig, target prober.Target) {
			target.State.Containers[0].Phase = nodekit.ContainerExited
			r.Update(target)
		},
		"vanished":    func(r *rig, target prober.Target) { r.Update(prober.Target{Pod: target.Pod}) },
		"terminating": func(r *rig, target prober.Target) { target.Terminating = true; r.Update(target) },
		"no probe":    func(r *rig, _ prober.Target) { r.Update(running("a", v1.Container{})) },
		"removed":     func(r *rig, _ prober.Target) { r.Remove(uid) },
		"stopped":     func(r *rig, target prober.Target) { r.stop(); r.Update(target) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t)
				r.script("up", hang)
				target := running("a", v1.Container{StartupProbe: scripted("up", v1.Probe{FailureThreshold: 1})})
				r.Update(target)
				r.until(500 * ms)
				end(r, target)
				equal(t, "time taken", time.Since(r.began), 500*ms)
				r.until(time.Minute)
				equal(t, "attempts", r.tried("up"), times(0))
				equal(t, "events", r.recorded(), nil)
				equal(t, "verdicts", r.Verdicts(uid), nil)
			})
		})
	}
}

func TestLateAnswerNeverLandsOnTheNextContainer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(o *prober.Options) {
			o.Execer = execFunc(func(_ context.Context, asked nodekit.ContainerID, _ []string) (nodekit.ExecResult, error) {
				if asked != id("old") {
					return nodekit.ExecResult{ExitCode: 1}, nil
				}
				time.Sleep(900 * ms)
				return nodekit.ExecResult{}, nil
			})
		})
		c := v1.Container{ReadinessProbe: scripted("ready", v1.Probe{})}
		r.Update(running("old", c))
		r.until(500 * ms)
		r.Update(running("new", c))
		r.until(2 * s)
		equal(t, "changes", r.announced(), nil)
		equal(t, "verdicts", r.Verdicts(uid), nil)
	})
}

func TestSeeding(t *testing.T) {
	for name, c := range map[string]struct {
		published *v1.PodStatus
		want      nodekit.ContainerVerdicts
	}{
		"ready stays ready, kubernetes#100277":           {published("a", true, true), nodekit.ContainerVerdicts{Startup: nodekit.Passing, Readiness: nodekit.Passing}},
		"unstarted stays unready, kubernetes#142305":     {published("a", false, false), nodekit.ContainerVerdicts{}},
		"another ID inherits nothing, kubernetes#141473": {published("old", true, true), nodekit.ContainerVerdicts{}},
		"started but unready":                            {published("a", true, false), nodekit.ContainerVerdicts{Startup: nodekit.Passing}},
	} {
		t.Run(name, func(t *testing.T) {
			m, err := prober.New(prober.Options{})
			if err != nil {
				t.Fatal(err)
			}
			target := running("a", allThree())
			target.Published = c.published
			m.Update(target)
			equal(t, "verdicts before Run", m.Verdicts(uid)[id("a")], c.want)
		})
	}
}

func TestSeededVerdictYieldsOnlyToTheThreshold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("ready", fail)
		target := running("a", v1.Container{ReadinessProbe: scripted("ready", v1.Probe{})})
		target.Published = published("a", true, true)
		r.Update(target)
		before := r.Verdicts(uid)
		r.until(35 * s)
		r.Update(target)
		equal(t, "attempts", r.tried("ready"), times(10*s, 20*s, 30*s))
		equal(t, "changes", r.announced(), times(30*s))
		equal(t, "verdict, though Published is passed again", r.verdicts("a").Readiness, nodekit.Failing)
		equal(t, "verdict handed out earlier", before[id("a")].Readiness, nodekit.Passing)
	})
}

// kubernetes#136910
func TestStartedSidecarStaysStarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("up", fail)
		c := allThree()
		c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
		target := running("a", c)
		target.Pod.Spec = v1.PodSpec{InitContainers: target.Pod.Spec.Containers}
		target.Published = &v1.PodStatus{InitContainerStatuses: published("a", true, false).ContainerStatuses}
		r.Update(target)
		r.until(time.Minute)
		equal(t, "verdicts", r.verdicts("a"), nodekit.ContainerVerdicts{Startup: nodekit.Passing, Liveness: nodekit.Passing, Readiness: nodekit.Passing})
		equal(t, "startup attempts", r.tried("up"), nil)
	})
}

func TestPlainInitContainersAreNotProbed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		target := running("a", allThree())
		target.Pod.Spec = v1.PodSpec{InitContainers: target.Pod.Spec.Containers}
		r.Update(target)
		r.until(time.Minute)
		equal(t, "attempts", r.tried("up"), nil)
	})
}

func TestProbeFollowsThePodIP(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dialed := make(chan string, 10)
		r := newRig(t, func(o *prober.Options) {
			o.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
				dialed <- address
				return nil, net.ErrClosed
			}
		})
		target := running("a", v1.Container{StartupProbe: &v1.Probe{
			ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(80)}}, PeriodSeconds: 300,
		}})
		for i, ips := range [][]netip.Addr{nil, {netip.IPv6Loopback(), loopback}, nil} {
			target.State.IPs = ips
			r.Update(target)
			r.until(time.Duration(i+1) * s)
			equal(t, "dials so far", len(dialed), min(i, 1))
		}
		r.until(301 * s)
		equal(t, "addresses", []string{<-dialed, <-dialed}, []string{"[::1]:80", "[::1]:80"})
	})
}

func TestRunStartsEarlierTargetsAndOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		m, err := prober.New(prober.Options{Execer: r})
		if err != nil {
			t.Fatal(err)
		}
		m.Update(running("a", allThree()))
		r.until(time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), s)
		defer cancel()
		equal(t, "Run", m.Run(ctx), nil)
		equal(t, "attempts", r.tried("up"), times(time.Minute))
		equal(t, "second Run fails", m.Run(ctx) != nil, true)
	})
}

func TestNewRefusesABadUserAgent(t *testing.T) {
	if _, err := prober.New(prober.Options{UserAgent: "a\r\nb: c"}); err == nil {
		t.Error("it was accepted")
	}
}

func TestStats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.script("live", pass, hang, fault, fault, fault, pass)
		r.script("ready", fail, fail, fail, pass)
		c := v1.Container{LivenessProbe: scripted("live", v1.Probe{}), ReadinessProbe: scripted("ready", v1.Probe{PeriodSeconds: 100})}
		r.Update(running("a", c))
		r.until(25 * s)
		r.Update(running("b", c))
		r.until(26 * s)

		buckets := func(quick, all uint64) map[float64]uint64 {
			return map[float64]uint64{.005: quick, .01: quick, .025: quick, .05: quick, .1: quick, .25: quick, .5: quick, 1: all, 2.5: all, 5: all, 10: all}
		}
		equal(t, "stats", slices.Collect(r.Stats()), []prober.Stats{
			{Namespace: "default", Pod: "web", PodUID: uid, Container: "main", Kind: prober.Liveness, Passed: 2, Failed: 1, Errored: 1, Duration: s, Buckets: buckets(3, 4)},
			{Namespace: "default", Pod: "web", PodUID: uid, Container: "main", Kind: prober.Readiness, Passed: 2, Failed: 1, Buckets: buckets(3, 3)},
		})
		r.Remove(uid)
		equal(t, "stats after Remove", slices.Collect(r.Stats()), nil)
	})
}
