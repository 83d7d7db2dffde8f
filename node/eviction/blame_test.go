package eviction

import (
	"context"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
)

func TestBystanderWithFilesOfItsOwnIsSpared(t *testing.T) {
	for name, c := range map[string]struct {
		quiet, dead uint64
		measured    time.Duration
		ends        []string
	}{
		"the culprit's layer is measured late": {30, 300, 8 * time.Second, []string{"writer at 8s, 1s"}},
		"removing a dead container is enough":  {100, 60, 0, nil},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(_ *testing.T, r *rig) {
				r.add(newPod("quiet"), load{disk: c.quiet})
				r.add(newPod("writer"), load{disk: 1})
				r.set("", load{disk: 919 - c.quiet - c.dead})
				r.set(deadLoad, load{disk: c.dead})
				r.dead = &deadContainer{pod: "writer", measuredAt: r.start.Add(c.measured)}
				r.run(Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100)}, Containers: r})
				r.until(time.Minute)
				r.wantEnds(c.ends...)
			})
		})
	}
}

// lateRuntime can't measure layers for its first half minute.
type lateRuntime struct{ *rig }

func (l lateRuntime) PodStorage(ctx context.Context, pod *v1.Pod) (statsapi.PodStats, error) {
	if time.Since(l.start) >= 30*time.Second {
		return l.rig.PodStorage(ctx, pod)
	}
	withoutLayers, _ := l.PodUsage(pod)
	return withoutLayers, nodekit.ErrRuntimeUnavailable
}

func TestNoPodIsBlamedWhileTheRuntimeIsAway(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.add(newPod("quiet"), load{disk: 3})
		r.add(newPod("writer"), load{disk: 1})
		r.set(deadLoad, load{disk: 950})
		r.dead = &deadContainer{pod: "writer", measuredAt: r.start.Add(time.Second)}
		m, err := New("node", r.store, lateRuntime{r}, r, Options{Thresholds: []Threshold{hard(NodeFSAvailable, 100)}})
		if err != nil {
			t.Fatal(err)
		}
		go func() { _ = m.Run(t.Context()) }()
		r.until(35 * time.Second)
		equal(t, "the first eviction", r.ends[0], "writer at 30s, 1s")
	})
}
