package prober_test

import (
	"context"
	"flag"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

// The -rapid.seed flag overrides this.
func init() { _ = flag.Set("rapid.seed", "1") }

// TestThresholdsAndPeriodsHoldForAnyOutcomes judges a run by what a pod's author was
// promised, whatever extra tries and slots do to the schedule.
func TestThresholdsAndPeriodsHoldForAnyOutcomes(t *testing.T) {
	type attempt struct {
		at      time.Time
		passed  bool
		verdict nodekit.Verdict // before it
	}
	rapid.Check(t, func(rt *rapid.T) {
		probe := v1.Probe{
			InitialDelaySeconds: rapid.Int32Range(0, 5).Draw(rt, "delay"),
			PeriodSeconds:       rapid.Int32Range(1, 10).Draw(rt, "period"),
			SuccessThreshold:    rapid.Int32Range(1, 3).Draw(rt, "successes"),
			FailureThreshold:    rapid.Int32Range(1, 4).Draw(rt, "failures"),
		}
		period := time.Duration(probe.PeriodSeconds) * s
		outcomes := rapid.SliceOfN(rapid.Bool(), 10, 60).Draw(rt, "outcomes")
		late := time.Duration(rapid.IntRange(0, 9999).Draw(rt, "start")) * ms

		var attempts []attempt
		var startedAt time.Time
		var announced, final nodekit.Verdict
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			var m *prober.Manager
			verdict := func() nodekit.Verdict { return m.Verdicts(uid)[id("a")].Readiness }
			done := make(chan struct{})
			var stop func()
			m, stop = start(t, prober.Options{
				OnChange: func(types.UID) { announced = verdict() },
				Execer: execFunc(func(ctx context.Context, _ nodekit.ContainerID, _ []string) (nodekit.ExecResult, error) {
					mu.Lock()
					defer mu.Unlock()
					attempts = append(attempts, attempt{time.Now(), false, verdict()})
					n := len(attempts) - 1
					if n == len(outcomes) {
						close(done)
						<-ctx.Done()
					} else if attempts[n].passed = outcomes[n]; outcomes[n] {
						return nodekit.ExecResult{}, nil
					}
					return nodekit.ExecResult{ExitCode: 1}, nil
				}),
			})
			time.Sleep(late)
			startedAt = time.Now()
			m.Update(running("a", v1.Container{ReadinessProbe: scripted("ready", probe)}))
			<-done
			stop()
			final = verdict()
		})

		if got := attempts[0].at.Sub(startedAt); got != time.Duration(probe.InitialDelaySeconds)*s {
			rt.Fatalf("first attempt after %v", got)
		}
		if announced != final {
			rt.Fatalf("last announced %v, but the verdict is %v", announced, final)
		}
		wasReady, streak := false, 0
		for i, a := range attempts[:len(outcomes)] {
			next := attempts[i+1]
			if streak++; i > 0 && attempts[i-1].passed != a.passed {
				streak = 1
			}
			threshold, towards := int(probe.FailureThreshold), nodekit.Failing
			if a.passed {
				threshold, towards = int(probe.SuccessThreshold), nodekit.Passing
			}
			lasted := a.at.Sub(attempts[i-streak+1].at)
			earned := streak >= threshold && lasted >= time.Duration(threshold-1)*period
			switch gap := next.at.Sub(a.at); {
			case next.verdict != a.verdict && (next.verdict != towards || !earned):
				rt.Fatalf("attempt %d made it %v after %d alike in %v", i, next.verdict, streak, lasted)
			case streak >= threshold && (a.passed || wasReady) && next.verdict != towards:
				rt.Fatalf("attempt %d left it %v after %d alike", i, next.verdict, streak)
			case gap <= 0 || gap > period || wasReady && gap != period:
				rt.Fatalf("attempt %d is followed after %v", i, gap)
			}
			wasReady = slices.ContainsFunc(attempts[:i+2], func(a attempt) bool { return a.verdict == nodekit.Passing })
		}
	})
}
