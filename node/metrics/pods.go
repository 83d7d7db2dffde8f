package metrics

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// podMetrics are the series that need to know what has become of each pod so far.
type podMetrics struct {
	admissions *admissionMetrics
	starts     *startMetrics
	steps      *stepMetrics
	resizes    *resizeMetrics

	restarted, orphaned *prometheus.CounterVec

	mu   sync.Mutex
	pods map[types.UID]*pod
	// orphans are the pods that are being removed, and were never in the store.
	orphans map[types.UID]workerState
	// lastGone is the pod that left the store last.
	lastGone types.UID
}

// pod is one life of a pod in the store.
type pod struct {
	*nodekit.PodSnapshot
	seen time.Time
	admission
	start
	// creatingSince is when it was admitted, until its "create" has been counted.
	creatingSince time.Time
	// preparingSince is when it first wanted its volumes, until it has them.
	preparingSince time.Time
}

// workerState is the label lifecycle of kubelet_working_pods.
type workerState string

const (
	syncing     workerState = "sync"
	terminating workerState = "terminating"
	terminated  workerState = "terminated"
)

var (
	workingPods = gaugeFamily("kubelet_working_pods",
		"Pods that have a worker. An orphan has left its source, and one that is runtime_only was only found on the node.", "lifecycle", "config", "static")
	ephemeralContainers = gaugeFamily("kubelet_managed_ephemeral_containers", "Ephemeral containers in the node's pods.")
)

func newPodMetrics(c *collectors) *podMetrics {
	m := &podMetrics{
		admissions: newAdmissionMetrics(c),
		starts:     newStartMetrics(c),
		steps:      newStepMetrics(c),
		resizes:    newResizeMetrics(c),

		restarted: c.counter("kubelet_restarted_pods_total", "Pods that came back with the same UID.", "static"),
		orphaned:  c.counter("kubelet_orphaned_runtime_pods_total", "Pods that were found on the node, and that no source wants."),

		pods:    map[types.UID]*pod{},
		orphans: map[types.UID]workerState{},
	}
	m.restarted.WithLabelValues("")
	m.restarted.WithLabelValues("true")
	*c = append(*c, newReader(m.read, workingPods, ephemeralContainers, pendingResizes, resizesInProgress, firstNetworkPod))
	return m
}

// follow takes in a change of the store.
func (m *podMetrics) follow(old, current *nodekit.PodSnapshot) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case current == nil:
		m.lastGone = old.Pod.UID
		delete(m.pods, old.Pod.UID)
	case old == nil:
		if current.Pod.UID == m.lastGone {
			m.restarted.WithLabelValues(staticLabel(current)).Inc()
		}
		m.pods[current.Pod.UID] = &pod{PodSnapshot: current, seen: time.Now(), start: newStart(current)}
	default:
		p := m.pods[current.Pod.UID]
		p.PodSnapshot = current
		m.starts.follow(p)
		m.resizes.countRequests(old.Pod, current.Pod)
	}
}

func (m *podMetrics) beginStep(op nodekit.Operation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[op.Pod.UID]
	switch {
	case p == nil && m.orphans[op.Pod.UID] == "":
		m.orphans[op.Pod.UID] = terminating
		m.orphaned.WithLabelValues().Inc()
	case p != nil && op.Name == "Prepare" && p.preparingSince.IsZero():
		p.preparingSince = time.Now()
	}
}

func (m *podMetrics) endStep(e ended) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.orphans[e.Pod.UID] != "" {
		m.endOrphansStep(e)
		return
	}
	p := m.pods[e.Pod.UID]
	if p == nil {
		return
	}
	switch {
	case e.Name == "Admit":
		m.admissions.endStep(p, e)
		return
	case e.Name == "Prepare" && e.Err == nil:
		p.preparingSince = time.Time{}
	case e.Name == "Resize":
		m.resizes.endStep(e)
	}
	m.steps.end(p, e)
}

func (m *podMetrics) endOrphansStep(e ended) {
	switch {
	case e.Err != nil:
	case e.Name == "Release":
		m.orphans[e.Pod.UID] = terminated
	case e.Name == "Purge":
		delete(m.orphans, e.Pod.UID)
	}
}

// endHook is called for every call of a hook, and takes the lock for few.
func (m *podMetrics) endHook(e ended) {
	if e.Err == nil && e.Hook != topologyHook {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[e.Pod.UID]; p != nil {
		p.noteHook(e)
	}
}

func (m *podMetrics) endImageOperation(e ended) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// The pod does not wait for an early pull. If it comes to, that is an operation of its own.
	if p := m.pods[e.Pod.UID]; p != nil && e.Name == "Pull" && e.Hook != "prefetch" {
		p.notePull(e.Duration)
	}
}

// preparingSince is zero unless the pod waits for its volumes.
func (m *podMetrics) preparingSince(uid types.UID) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[uid]; p != nil {
		return p.preparingSince
	}
	return time.Time{}
}

// workerClass has the labels of kubelet_working_pods.
type workerClass struct {
	state          workerState
	config, static string
}

// census counts the pods of one moment.
type census struct {
	workers   map[workerClass]int
	ephemeral int
	resizes   resizeCensus
	// firstNetworkPod is nil until one has started.
	firstNetworkPod *time.Duration
}

func (m *podMetrics) takeCensus() census {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := census{workers: map[workerClass]int{}, firstNetworkPod: m.starts.firstNetworkPod}
	for _, p := range m.pods {
		// The kubelet gives no worker to a pod that it has refused.
		if p.verdict == refused {
			continue
		}
		c.workers[p.workerClass()]++
		c.ephemeral += len(p.Pod.Spec.EphemeralContainers)
		c.resizes.add(p.Status)
	}
	for _, state := range m.orphans {
		c.workers[workerClass{state, "runtime_only", "unknown"}]++
	}
	return c
}

func (m *podMetrics) read(s *scrape) {
	c := m.takeCensus()
	for _, state := range []workerState{syncing, terminating, terminated} {
		for _, class := range []workerClass{
			{state, "desired", ""}, {state, "desired", "true"}, {state, "orphan", ""}, {state, "orphan", "true"}, {state, "runtime_only", "unknown"},
		} {
			s.add(workingPods, float64(c.workers[class]), string(state), class.config, class.static)
		}
	}
	s.add(ephemeralContainers, float64(c.ephemeral))
	c.resizes.report(s)
	if c.firstNetworkPod != nil {
		s.add(firstNetworkPod, c.firstNetworkPod.Seconds())
	}
}

func (p *pod) workerClass() workerClass {
	class := workerClass{state: syncing, config: "desired", static: staticLabel(p.PodSnapshot)}
	if p.Removed {
		class.config = "orphan"
	}
	switch {
	case p.Status != nil && podstatus.Terminal(p.Status):
		class.state = terminated
	case p.Removed, p.Pod.DeletionTimestamp != nil:
		class.state = terminating
	}
	return class
}

func staticLabel(snapshot *nodekit.PodSnapshot) string {
	if snapshot.Source.Mirrored() {
		return "true"
	}
	return ""
}
