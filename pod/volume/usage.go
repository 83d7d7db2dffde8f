package volume

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/fsusage"
)

// usageWait is how long a volume that is slow to be measured holds up the others' figures.
const usageWait = 2 * time.Second

// A gauge remembers how full a volume is.
type gauge struct {
	// name is the volume's in its pod.
	name    string
	claim   *statsapi.PVCReference
	measure func(context.Context) (*statsapi.FsStats, error)
	// source is for [Options.OnMeasure]. It is empty for a CSI volume.
	source string

	mu sync.Mutex
	// last is nil unless the last measurement has a result.
	last      *statsapi.FsStats
	askedAt   time.Time
	measuring bool
}

// Usage returns, by pod, how full the volumes are that have a file system or a device of
// their own: CSI, NFS and local ones, and a plugin's that are [Source.External]. It measures
// those whose figures are older than [Options.UsagePeriod], and leaves out one that fails or
// does not answer.
func (m *Manager) Usage(ctx context.Context) map[types.UID][]statsapi.VolumeStats {
	gauges := m.gauges()
	var measurements []<-chan struct{}
	for _, g := range slices.Concat(slices.Collect(maps.Values(gauges))...) {
		if done := m.measureIfStale(g); done != nil {
			measurements = append(measurements, done)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, usageWait)
	defer cancel()
	for _, done := range measurements {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}

	usage := map[types.UID][]statsapi.VolumeStats{}
	for uid, ofPod := range gauges {
		for _, g := range ofPod {
			if stats := g.read(m.opts.UsagePeriod); stats != nil {
				usage[uid] = append(usage[uid], statsapi.VolumeStats{Name: g.name, PVCRef: g.claim, FsStats: *stats})
			}
		}
	}
	return usage
}

func (m *Manager) gauges() map[types.UID][]*gauge {
	m.mu.Lock()
	defer m.mu.Unlock()
	gauges := map[types.UID][]*gauge{}
	for uid, p := range m.pods {
		p.mu.Lock()
		if len(p.gauges) > 0 {
			gauges[uid] = slices.Clone(p.gauges)
		}
		p.mu.Unlock()
	}
	return gauges
}

// measureIfStale returns a channel that is closed at the end of the measurement, if it starts one.
func (m *Manager) measureIfStale(g *gauge) <-chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.measuring || time.Since(g.askedAt) < m.opts.UsagePeriod {
		return nil
	}
	g.measuring, g.askedAt = true, time.Now()
	done := make(chan struct{})
	m.refreshes.Go(func(ctx context.Context) {
		defer close(done)
		began := time.Now()
		stats, err := g.measure(ctx)
		if m.opts.OnMeasure != nil && g.source != "" {
			m.opts.OnMeasure(g.source, time.Since(began))
		}
		if err != nil {
			logr.FromContextOrDiscard(ctx).V(1).Info("Can't measure a volume", "volume", g.name, "err", err)
		}
		g.mu.Lock()
		defer g.mu.Unlock()
		g.last, g.measuring = stats, false
	})
	return done
}

// read returns the last figures, unless the measurement that follows them has hung for a period.
func (g *gauge) read(period time.Duration) *statsapi.FsStats {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.measuring && time.Since(g.askedAt) > max(period, usageWait) {
		return nil
	}
	return g.last
}

// gaugeFor returns nil for a volume that is on the node's own disk or in its memory.
func (m *Manager) gaugeFor(spec Spec, source Source, dirName string) *gauge {
	g := &gauge{name: spec.Volume.Name}
	switch uid := spec.Pod.UID; {
	case m.isCSI(spec):
		g.measure = func(ctx context.Context) (*statsapi.FsStats, error) { return m.opts.CSI.Measure(ctx, uid, dirName) }
	case source.External && spec.isBlock():
		g.source = "block"
		g.measure = func(context.Context) (*statsapi.FsStats, error) { return fsusage.OfDevice(source.Path) }
	case source.External:
		g.source = "statfs"
		g.measure = func(context.Context) (*statsapi.FsStats, error) { return fsusage.Of(source.Path) }
	default:
		return nil
	}
	if bound := spec.PersistentVolume; bound != nil {
		g.claim = &statsapi.PVCReference{Namespace: bound.Spec.ClaimRef.Namespace, Name: bound.Spec.ClaimRef.Name}
	}
	return g
}
