package prober

import (
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
)

// Kind is the purpose of a probe, spelt as in events and metrics.
type Kind string

// The kinds of probe.
const (
	Startup   Kind = "Startup"
	Liveness  Kind = "Liveness"
	Readiness Kind = "Readiness"
)

type pod struct {
	spec        *v1.Pod
	ip          netip.Addr
	terminating bool
	containers  map[string]*container // only those with probes
	verdicts    nodekit.Verdicts      // shared with callers, so replaced on change
}

// container is a container of the spec, with its newest instance.
type container struct {
	pod      *pod
	spec     *v1.Container
	workers  map[Kind]*worker
	counters map[Kind]*counters
	instance
}

// instance is what starts afresh each time that the container does.
type instance struct {
	id           nodekit.ContainerID
	phase        nodekit.ContainerPhase
	restartCount int32
	startedAt    time.Time
	verdicts     nodekit.ContainerVerdicts
	// established means that an earlier agent had it started and ready.
	established bool
	wasReady    bool
}

// probe returns the container's probe of a kind, or nil, and where its verdict is kept.
func (c *container) probe(kind Kind) (*v1.Probe, *nodekit.Verdict) {
	switch kind {
	case Startup:
		return c.spec.StartupProbe, &c.verdicts.Startup
	case Liveness:
		return c.spec.LivenessProbe, &c.verdicts.Liveness
	default:
		return c.spec.ReadinessProbe, &c.verdicts.Readiness
	}
}

// needs reports whether the probe of a kind should be running.
func (c *container) needs(kind Kind) bool {
	probe, verdict := c.probe(kind)
	if probe == nil || c.phase != nodekit.ContainerRunning {
		return false
	}
	switch kind {
	case Startup:
		return !c.pod.terminating && *verdict == nodekit.Undecided
	case Liveness:
		return !c.pod.terminating && *verdict != nodekit.Failing && c.verdicts.Started(c.spec)
	default:
		return c.verdicts.Started(c.spec)
	}
}

func (c *container) stopWorkers() {
	for _, w := range c.workers {
		w.stop()
	}
}

// reconcile starts and stops a container's workers.
func (m *Manager) reconcile(c *container, now time.Time) {
	for _, kind := range []Kind{Startup, Liveness, Readiness} {
		switch w, needed := c.workers[kind], m.running() && c.needs(kind); {
		case needed && w == nil:
			c.workers[kind] = m.startWorker(c, kind, now)
		case !needed && w != nil:
			w.stop()
		}
	}
}

func (m *Manager) update(p *pod, target Target, now time.Time) {
	state := podstate.NewestFirst(target.State)
	if state == nil {
		state = &nodekit.PodState{}
	}
	// A runtime may stop reporting the address before the containers have stopped.
	ip := p.ip
	if len(state.IPs) > 0 {
		ip = state.IPs[0]
	} else if !ip.IsValid() && target.Pod.Spec.HostNetwork {
		ip = hostAddress(target.Pod)
	}
	moved := ip != p.ip
	p.ip = ip
	p.spec, p.terminating = target.Pod, target.Terminating

	stale := false
	for spec := range podspec.All(target.Pod) {
		if !isProbed(spec) {
			continue
		}
		c := p.containers[spec.Name]
		if c == nil {
			c = &container{pod: p, workers: map[Kind]*worker{}, counters: map[Kind]*counters{}}
			p.containers[spec.Name] = c
		}
		c.spec = spec.Container
		var newest nodekit.ContainerState
		if observed := state.Newest(spec.Name); observed != nil {
			newest = *observed
		}
		switch {
		case newest.ID != c.id:
			c.stopWorkers()
			c.instance = seed(spec.Container, newest.ID, target.Published)
			stale = true
		case c.restartedAs(&newest):
			c.stopWorkers()
			c.instance = instance{id: newest.ID}
			stale = true
		case moved:
			c.stopWorkers()
		}
		c.phase = newest.Phase
		c.restartCount = newest.RestartCount
		c.startedAt = newest.StartedAt
		m.reconcile(c, now)
	}
	// No API server lets a pod lose a probe, but other sources of pods may.
	for name, c := range p.containers {
		if spec, ok := podspec.Find(target.Pod, name); !ok || !isProbed(spec) {
			c.stopWorkers()
			delete(p.containers, name)
			stale = true
		}
	}
	if stale {
		p.publish()
	}
}

// restartedAs reports whether a runtime has started the container again under the same ID.
func (i *instance) restartedAs(observed *nodekit.ContainerState) bool {
	if observed.Phase != nodekit.ContainerRunning {
		return false
	}
	if i.phase == nodekit.ContainerExited || observed.RestartCount > i.restartCount {
		return true
	}
	return !i.startedAt.IsZero() && observed.StartedAt.After(i.startedAt)
}

// hostAddress is where a pod on the host's network is reached if its runtime doesn't say.
func hostAddress(pod *v1.Pod) netip.Addr {
	if ip, err := netip.ParseAddr(pod.Status.HostIP); err == nil {
		return ip
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

func isProbed(c podspec.Container) bool {
	return (c.Kind == podspec.App || c.Kind == podspec.Sidecar) &&
		(c.StartupProbe != nil || c.LivenessProbe != nil || c.ReadinessProbe != nil)
}

// seed returns a newly seen instance, with what the published status knows of it.
func seed(spec *v1.Container, id nodekit.ContainerID, published *v1.PodStatus) instance {
	seeded := instance{id: id}
	if published == nil || id == (nodekit.ContainerID{}) {
		return seeded
	}
	for _, status := range slices.Concat(published.InitContainerStatuses, published.ContainerStatuses) {
		if status.ContainerID != id.String() {
			continue
		}
		if spec.StartupProbe != nil && (status.Ready || ptr.Deref(status.Started, false)) {
			seeded.verdicts.Startup = nodekit.Passing
		}
		if spec.ReadinessProbe != nil && status.Ready {
			seeded.verdicts.Readiness = nodekit.Passing
		}
		seeded.established, seeded.wasReady = status.Ready, status.Ready
	}
	return seeded
}

// publish replaces the verdicts that callers see.
func (p *pod) publish() {
	p.verdicts = make(nodekit.Verdicts, len(p.containers))
	for _, c := range p.containers {
		if c.verdicts != (nodekit.ContainerVerdicts{}) {
			p.verdicts[c.id] = c.verdicts
		}
	}
}
