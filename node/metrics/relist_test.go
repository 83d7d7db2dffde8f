package metrics_test

import (
	"context"
	"math"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	scrapeInterval = 30 * time.Second
	rateWindow     = 5 * time.Minute
)

// plegAlerts are Prometheus rules. The condition is given the first and the last scrape of the window.
var plegAlerts = map[string]struct {
	holds   func(first, last page) bool
	lasting time.Duration
}{
	// kubernetes-mixin's KubeletPlegDurationHigh.
	"duration": {
		func(first, last page) bool { return p99("kubelet_pleg_relist_duration_seconds", first, last) >= 10 },
		5 * time.Minute,
	},
	"interval": {
		func(first, last page) bool { return p99("kubelet_pleg_relist_interval_seconds", first, last) >= 10 },
		5 * time.Minute,
	},
	// The kubelet's own limit for "PLEG is not healthy".
	"last seen": {
		func(_, last page) bool {
			return float64(time.Now().Unix())-last.value("kubelet_pleg_last_seen_seconds") > 180
		},
		0,
	},
}

// p99 is histogram_quantile(0.99, rate(name_bucket[5m])).
func p99(name string, first, last page) float64 {
	from, to := first[name].GetHistogram(), last[name].GetHistogram()
	rank := 0.99 * float64(to.GetSampleCount()-from.GetSampleCount())
	if rank == 0 {
		return math.NaN()
	}
	var lower, below float64
	for i, bucket := range to.GetBucket() {
		count := increase(from.GetBucket()[i], bucket)
		if count >= rank {
			return lower + (bucket.GetUpperBound()-lower)*(rank-below)/(count-below)
		}
		lower, below = bucket.GetUpperBound(), count
	}
	return lower
}

func increase(from, to *dto.Bucket) float64 {
	return float64(to.GetCumulativeCount() - from.GetCumulativeCount())
}

// monitor scrapes a rig and evaluates the alerts.
type monitor struct {
	*rig
	window       []page
	pendingSince map[string]time.Time
}

// watch returns the alerts that were pending at some time, and those of them that fired.
func (m *monitor) watch(d time.Duration) (pending, fired []string) {
	wasPending, hasFired := sets.New[string](), sets.New[string]()
	for range d / scrapeInterval {
		advance(scrapeInterval)
		m.window = append(m.window, scrape(m.T, m.registry))
		m.window = m.window[max(len(m.window)-int(rateWindow/scrapeInterval), 0):]
		for name, alert := range plegAlerts {
			if !alert.holds(m.window[0], m.window[len(m.window)-1]) {
				delete(m.pendingSince, name)
				continue
			}
			if m.pendingSince[name].IsZero() {
				m.pendingSince[name] = time.Now()
			}
			wasPending.Insert(name)
			if time.Since(m.pendingSince[name]) >= alert.lasting {
				hasFired.Insert(name)
			}
		}
	}
	return sets.List(wasPending), sets.List(hasFired)
}

// withMonitor begins with a node that has been healthy, with no alert so much as pending.
func withMonitor(t *testing.T, opts critest.Options, test func(*monitor)) {
	opts.Images = []string{"app:1"}
	withRig(t, opts, func(r *rig) {
		r.start([]*v1.Pod{newPod("web")})
		m := &monitor{rig: r, pendingSince: map[string]time.Time{}}
		pending, _ := m.watch(15 * time.Minute)
		check.Equal(r, "alerts on a healthy node", pending, []string{})
		test(m)
	})
}

// beforeLists runs f ahead of each list of sandboxes.
func (m *monitor) beforeLists(f func(context.Context) error) (remove func()) {
	return critest.Before(m.cri, func(ctx context.Context, request proto.Message) error {
		switch request.(type) {
		case *runtimeapi.ListPodSandboxRequest, *runtimeapi.StreamPodSandboxesRequest:
			return f(ctx)
		default:
			return nil
		}
	})
}

func takeTwelveSeconds(ctx context.Context) error { return background.Sleep(ctx, 12*time.Second) }

func TestPLEGAlertsFireOnASickRuntime(t *testing.T) {
	for name, test := range map[string]struct {
		sicken func(*monitor) (cure func())
		want   []string
	}{
		"hung": {func(m *monitor) func() { return m.beforeLists(critest.Hang) }, []string{"duration", "interval", "last seen"}},
		"slow": {func(m *monitor) func() { return m.beforeLists(takeTwelveSeconds) }, []string{"duration", "interval"}},
		// As for the kubelet, a list that fails at once is not slow.
		"down": {func(m *monitor) func() { m.cri.Down(); return m.cri.Up }, []string{"interval", "last seen"}},
	} {
		for runtime, opts := range map[string]critest.Options{"with events": {}, "without": {Legacy: true}} {
			t.Run(name+" "+runtime, func(t *testing.T) {
				withMonitor(t, opts, func(m *monitor) {
					cure := test.sicken(m)
					_, fired := m.watch(9 * time.Minute)
					check.Equal(m, "alerts", fired, test.want)

					cure()
					m.watch(8 * time.Minute)
					pending, _ := m.watch(5 * time.Minute)
					check.Equal(m, "alerts after the cure", pending, []string{})
				})
			})
		}
	}
}

// To the kubelet, two slow relists are less than a hundredth of those in five minutes.
func TestPLEGAlertsForgiveAHiccup(t *testing.T) {
	withMonitor(t, critest.Options{}, func(m *monitor) {
		slowOnes := make(chan struct{}, 1)
		defer m.beforeLists(func(ctx context.Context) error {
			select {
			case <-slowOnes:
				return takeTwelveSeconds(ctx)
			default:
				return nil
			}
		})()
		for _, pause := range []time.Duration{3 * time.Minute, 10 * time.Minute} {
			slowOnes <- struct{}{}
			_, fired := m.watch(pause)
			check.Equal(m, "alerts", fired, []string{})
		}

		const relists = "kubelet_pleg_relist_duration_seconds"
		before := scrape(m.T, m.registry).value(relists)
		advance(5 * time.Minute)
		check.Equal(m, "relists in five healthy minutes", scrape(m.T, m.registry).value(relists)-before, 10)
	})
}
