package main

import (
	"testing"
	"time"

	"github.com/nodekit/nodekit/node/contention"
)

func TestRound(t *testing.T) {
	for d, want := range map[time.Duration]string{0: "0s", 999: "999ns", 4_126_000: "4.13ms", 12_345_678_000: "12.3s"} {
		if got := round(d).String(); got != want {
			t.Errorf("%d ns is shown as %s, want %s", d, got, want)
		}
	}
}

func TestTableShowsWhatWasAdded(t *testing.T) {
	pod := func(name string) contention.PodRef { return contention.PodRef{Namespace: "a", Name: name} }
	hindered := func(name, by string, delay time.Duration) contention.Stats {
		cost := contention.Cost{Delay: delay}
		return contention.Stats{Pod: pod(name), Container: "c", Neighbours: cost, Offenders: []contention.Offender{{Pod: pod(by), Cost: cost}}}
	}
	limited := contention.Stats{Pod: pod("limited"), Container: "c", Quota: contention.Cost{Delay: time.Minute}}
	earlier := []contention.Stats{hindered("calm", "x", time.Hour), hindered("old", "y", time.Hour)}
	later := []contention.Stats{earlier[0], limited, hindered("new", "z", 2*time.Second), hindered("old", "y", time.Hour+time.Second)}

	const want = `VICTIM       P99 DELAY  SELF  QUOTA  SYSTEM  NEIGHBOURS  TOP OFFENDER
a/new/c      0s         0s    0s     0s      2s          a/z
a/old/c      0s         0s    0s     0s      1s          a/y
a/limited/c  0s         0s    1m0s   0s      0s          -
`
	if got := table(earlier, later); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
