package contention

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// gather returns the series of a counter or the sums of a histogram, by the value of a label.
func (r *rig) gather(name, pod, label string) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	check.Must(r.t, registry.Register(r.Monitor))
	families, err := registry.Gather()
	check.Must(r.t, err)
	values := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.Metric {
			labels := map[string]string{}
			for _, l := range metric.Label {
				labels[l.GetName()] = l.GetValue()
			}
			if family.GetName() == "nodekit_container_"+name && labels["pod"] == pod {
				values[labels[label]] = metric.GetCounter().GetValue() + metric.GetHistogram().GetSampleSum()
			}
		}
	}
	return values
}

func TestMetricsNameTheWorstOfLate(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		victim := r.start(newPod("a", "victim"), "1")
		for i, name := range []string{"x", "y", "z"} {
			r.hinder(victim, r.start(newPod("b", name), "1"), time.Duration(i+1)*time.Minute)
		}
		r.pass(2 * interval)
		r.hinder(victim, r.start(newPod("b", "new"), "1"), time.Second)

		got := r.gather("offender_wait_seconds_total", "victim", "offender_pod")
		if want := map[string]float64{"new": 1, "z": 180, "y": 120}; !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		got = r.gather("preemptions_total", "victim", "cause")
		if want := map[string]float64{"self": 0, "neighbour": 4, "system": 0, "quota": 0}; !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		if got := r.gather("runqueue_delay_seconds", "victim", "container")["main"]; got != 361 {
			t.Errorf("the delays add up to %v", got)
		}
	})
}

func TestMetricsOfPodsWithOneName(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		old, victim, successor := r.start(newPod("a", "twin"), "1"), r.start(newPod("a", "victim"), "1"), newPod("a", "twin")
		successor.UID = "another"
		r.start(successor, "1")
		r.hinder(victim, old, time.Minute)
		r.hinder(victim, successor, time.Second)
		got := slices.Collect(maps.Values(r.gather("offender_wait_seconds_total", "victim", "offender_pod")))
		if !slices.Equal(got, []float64{1}) {
			t.Errorf("got %v", got)
		}
	})
}
