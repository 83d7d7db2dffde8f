package csi

import (
	"context"
	"slices"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
)

// operationNames are what an observer calls the jobs. Expanding is not among them, since
// most such jobs only find that the claim has not grown.
var operationNames = map[step]string{
	attach:    "AwaitAttachment",
	stage:     "Stage",
	publish:   "SetUp",
	unpublish: "TearDown",
	unstage:   "Unstage",
}

// pluginName is the kubelet's for the volumes of a driver.
func pluginName(driver string) string { return "kubernetes.io/csi:" + driver }

// performObserved is [Manager.perform], shown to the observer.
func (m *Manager) performObserved(ctx context.Context, v *volume, j job) outcome {
	name, isShown := operationNames[j.step]
	if !isShown {
		return m.perform(ctx, v, j)
	}
	op := nodekit.Operation{
		Kind:     nodekit.OperationVolume,
		Name:     name,
		Subject:  j.driver.volume,
		Provider: pluginName(v.driver),
		Migrated: j.driver.migrated,
	}
	if j.source != nil {
		pod := j.source.pod
		op.Pod = nodekit.PodRef{UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name}
	}
	ctx, end := observe.Begin(ctx, m.opts.Observer, op)
	o := m.perform(ctx, v, j)
	end(o.err)
	return o
}

// CountVolumes returns how many volumes pods want, and how many are staged or published, by
// the kubelet's name for their plugin: "kubernetes.io/csi:" and the driver's.
func (m *Manager) CountVolumes() (wantedVolumes, setUp map[string]int) {
	wantedVolumes, setUp = map[string]int{}, map[string]int{}
	isWanted := func(p *publication) bool { return p.intent == wanted }
	isPublished := func(p *publication) bool { return p.published == done }
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.volumes {
		if slices.ContainsFunc(v.publications, isWanted) {
			wantedVolumes[pluginName(v.driver)]++
		}
		if v.staged == done || slices.ContainsFunc(v.publications, isPublished) {
			setUp[pluginName(v.driver)]++
		}
	}
	return wantedVolumes, setUp
}
