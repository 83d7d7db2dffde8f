package volume

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/event"
)

const refreshInterval = time.Second

var refreshBackOff = backoff.Policy{Initial: time.Second, Max: 2 * time.Minute}

// retry is the state of a volume whose files are out of date.
type retry struct {
	timer *time.Timer
	delay time.Duration
}

func (r *retry) stop() {
	if r.timer != nil {
		r.timer.Stop()
	}
}

// refreshPod has all of a pod's projected files brought up to date.
func (m *Manager) refreshPod(uid types.UID) {
	if p := m.lookUp(uid); p != nil {
		m.refresh(p, slices.Collect(maps.Values(p.volumes))...)
	}
}

// refresh has volumes' files brought up to date, without waiting. The first call acts at
// once, and later ones share a rewrite each refreshInterval, so that a source which
// keeps changing can't keep the disk busy.
func (m *Manager) refresh(p *podVolumes, volumes ...*volume) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, v := range volumes {
		if _, ok := projectionOf(v.spec); ok && !slices.Contains(p.outdated, v) {
			p.outdated = append(p.outdated, v)
		}
	}
	if p.pausing || len(p.outdated) == 0 {
		return
	}
	for _, v := range p.outdated {
		m.rewrite(p, v)
	}
	p.outdated = nil
	p.pausing = true
	m.refreshes.After(refreshInterval, func(context.Context) {
		p.mu.Lock()
		p.pausing = false
		p.mu.Unlock()
		m.refresh(p)
	})
}

// rewrite projects a volume anew, on a goroutine of its own. During set-up, it follows that.
func (m *Manager) rewrite(p *podVolumes, v *volume) {
	if v.queued.Swap(true) {
		return
	}
	m.refreshes.Go(func(ctx context.Context) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(p.alive, cancel)()

		v.mu.Lock()
		defer v.mu.Unlock()
		v.queued.Store(false)
		spec := Spec{Pod: p.pod.Load(), Volume: v.spec}
		if !m.isProjection(spec) || v.source == nil || p.alive.Err() != nil {
			return
		}
		switch err := m.project(ctx, p.dir, spec); {
		case err == nil:
			v.retry.stop()
			v.retry = retry{}
		case ctx.Err() == nil:
			logr.FromContextOrDiscard(ctx).V(1).Info("Can't update a volume", "pod", spec.Pod.Namespace+"/"+spec.Pod.Name, "volume", v.spec.Name, "err", err)
			m.retryLater(p, v, err)
		}
	})
}

// retryLater reports that a volume keeps its old files. Its lock must be held.
func (m *Manager) retryLater(p *podVolumes, v *volume, err error) {
	event.Pod(m.opts.Recorder, p.pod.Load()).Warningf(reasonFailedMount, "%v", setUpError(v, err))
	v.retry.stop()
	v.retry.delay = refreshBackOff.Next(v.retry.delay)
	v.retry.timer = time.AfterFunc(backoff.Jitter(v.retry.delay), func() { m.refresh(p, v) })
}
