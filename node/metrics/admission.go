package metrics

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit"
)

// The names of the hooks in the packages of the same names.
const (
	topologyHook = "topologymanager"
	cpuHook      = "cpumanager"
	memoryHook   = "memorymanager"
)

// verdict is how a pod's admission has ended.
type verdict int

const (
	// undecided is also the verdict on a pod that an earlier agent admitted.
	undecided verdict = iota
	admitted
	refused
)

// admission is what has been seen of a pod's admission.
type admission struct {
	verdict verdict
	// refusedBy is the last hook that refused it.
	refusedBy string
	// aligning is the time that the topology manager took, if wasAligned.
	aligning   time.Duration
	wasAligned bool
}

func (a *admission) noteHook(e ended) {
	if _, isRefusal := errors.AsType[*nodekit.RefusalError](e.Err); isRefusal {
		a.refusedBy = e.Hook
	}
	if e.Hook == topologyHook && a.verdict == undecided {
		a.aligning += e.Duration
		a.wasAligned = true
	}
}

// admissionMetrics are the series on admission. A pod counts once, however often it was proposed.
type admissionMetrics struct {
	rejections                  *prometheus.CounterVec
	workerStart, containers     *prometheus.HistogramVec
	alignments, alignmentErrors *prometheus.CounterVec
	alignmentDuration           *prometheus.HistogramVec
	reasons                     labelValues

	// podMetrics.mu guards this.
	decisions decisions
}

// decisions are the counts that [Metrics.Placement] needs.
type decisions struct {
	admittedPods, admittedContainers uint64
	// These count refusals. splitCores are among those for cpus.
	numa, cpus, splitCores, memory uint64
}

func newAdmissionMetrics(c *collectors) *admissionMetrics {
	return &admissionMetrics{
		rejections: c.counter("kubelet_admission_rejections_total", "Pods that were refused.", "reason"),
		workerStart: c.histogram("kubelet_pod_worker_start_duration_seconds", "From first seeing a pod to having admitted it.",
			prometheus.DefBuckets),
		containers: c.histogram("kubelet_containers_per_pod_count", "The app containers of each admitted pod.",
			prometheus.ExponentialBuckets(1, 2, 5)),

		alignments:      c.counter("kubelet_topology_manager_admission_requests_total", "Pods that the topology manager was asked about."),
		alignmentErrors: c.counter("kubelet_topology_manager_admission_errors_total", "Those that it refused."),
		alignmentDuration: c.histogram("kubelet_topology_manager_admission_duration_ms", "How many milliseconds it took for each.",
			prometheus.ExponentialBuckets(0.05, 2, 15)),
	}
}

func (m *admissionMetrics) endStep(p *pod, e ended) {
	refusal, isRefusal := errors.AsType[*nodekit.RefusalError](e.Err)
	switch {
	case isRefusal:
		p.verdict = refused
		m.countRefusal(p.refusedBy, refusal.Reason)
	case e.Err == nil:
		p.verdict = admitted
		p.creatingSince = time.Now()
		spec := &p.Pod.Spec
		m.workerStart.WithLabelValues().Observe(time.Since(p.seen).Seconds())
		m.containers.WithLabelValues().Observe(float64(len(spec.Containers)))
		m.decisions.admittedPods++
		m.decisions.admittedContainers += uint64(len(spec.InitContainers) + len(spec.Containers))
	default:
		return // The pod waits.
	}
	if p.wasAligned {
		m.alignments.WithLabelValues().Inc()
		m.alignmentDuration.WithLabelValues().Observe(milliseconds(p.aligning))
	}
}

func (m *admissionMetrics) countRefusal(hook, reason string) {
	resource, isShortage := strings.CutPrefix(reason, "OutOf")
	if isShortage && !slices.Contains([]string{"cpu", "memory", "ephemeral-storage", "pods"}, resource) {
		reason = "OutOfExtendedResources"
	}
	m.rejections.WithLabelValues(m.reasons.admit(reason)).Inc()
	switch hook {
	case topologyHook:
		m.decisions.numa++
		m.alignmentErrors.WithLabelValues().Inc()
	case cpuHook:
		m.decisions.cpus++
		if reason == "SMTAlignmentError" {
			m.decisions.splitCores++
		}
	case memoryHook:
		m.decisions.memory++
	}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// Placement describes the managers that give containers CPUs and memory of their own.
type Placement struct {
	// CPUs is the Usage method in cpumanager.
	CPUs func() (shared int, exclusive map[int]int, pinned uint64)
	// InOneCache is the PinnedInOneCache method in cpumanager.
	InOneCache func() uint64
	// Memory is the PinnedContainers method in memorymanager.
	Memory func() uint64
	// WholeCores means that exclusive CPUs are whole cores, as under full-pcpus-only.
	WholeCores bool
	// SingleNUMAScope is the topology manager's scope, if its policy is single-numa-node.
	SingleNUMAScope string
}

var (
	sharedCPUs    = gaugeFamily("kubelet_cpu_manager_shared_pool_size_millicores", "The CPUs that containers share, less the reserved ones, under a policy that confines them.")
	exclusiveCPUs = gaugeFamily("kubelet_cpu_manager_exclusive_cpu_allocation_count", "The CPUs that containers have to themselves.")
	cpusOfNode    = gaugeFamily("kubelet_cpu_manager_allocation_per_numa", "Those CPUs, by NUMA node.", "numa_node")

	cpuRequests    = counterFamily("kubelet_cpu_manager_pinning_requests_total", "Containers that were given exclusive CPUs, or refused them.")
	cpuErrors      = counterFamily("kubelet_cpu_manager_pinning_errors_total", "Those that were refused.")
	memoryRequests = counterFamily("kubelet_memory_manager_pinning_requests_total", "Containers that were given pinned memory, or refused it.")
	memoryErrors   = counterFamily("kubelet_memory_manager_pinning_errors_total", "Those that were refused.")

	aligned   = counterFamily("kubelet_container_aligned_compute_resources_count", "Admissions with a guarantee of alignment.", "scope", "boundary")
	unaligned = counterFamily("kubelet_container_aligned_compute_resources_failure_count", "Refusals for want of that alignment.", "scope", "boundary")
)

// Placement returns the series of the CPU and memory managers. All the functions are required.
func (m *Metrics) Placement(p Placement) prometheus.Collector {
	return newReader(func(s *scrape) {
		m.pods.mu.Lock()
		d := m.pods.admissions.decisions
		m.pods.mu.Unlock()

		shared, exclusive, pinned := p.CPUs()
		all := 0
		for node, count := range exclusive {
			all += count
			s.add(cpusOfNode, float64(count), strconv.Itoa(node))
		}
		s.add(exclusiveCPUs, float64(all))
		s.add(sharedCPUs, float64(shared*1000))
		s.add(cpuRequests, float64(pinned+d.cpus))
		s.add(cpuErrors, float64(d.cpus))
		s.add(memoryRequests, float64(p.Memory()+d.memory))
		s.add(memoryErrors, float64(d.memory))

		var onWholeCores uint64
		if p.WholeCores {
			onWholeCores = pinned
		}
		s.add(aligned, float64(onWholeCores), "container", "physical_cpu")
		s.add(aligned, float64(p.InOneCache()), "container", "uncore_cache")
		s.add(unaligned, float64(d.splitCores), "container", "physical_cpu")
		if scope := p.SingleNUMAScope; scope != "" {
			count := d.admittedContainers
			if scope == "pod" {
				count = d.admittedPods
			}
			s.add(aligned, float64(count), scope, "numa_node")
			s.add(unaligned, float64(d.numa), scope, "numa_node")
		}
	}, sharedCPUs, exclusiveCPUs, cpusOfNode, cpuRequests, cpuErrors, memoryRequests, memoryErrors, aligned, unaligned)
}

// Allocation returns the series on preemptions, and on resizes that were infeasible or
// granted late. The function's maps are the fields of Counts in pod/allocation.
func Allocation(count func() (preempted, infeasible, grantedLate map[string]uint64)) prometheus.Collector {
	preemptions := counterFamily("kubelet_preemptions", "Pods that were ended to make room for a critical one.", "preemption_signal")
	infeasibleResizes := counterFamily("kubelet_pod_infeasible_resizes_total", "Resizes that can never be granted.", "reason_detail")
	lateResizes := counterFamily("kubelet_pod_deferred_accepted_resizes_total", "Resizes that were granted after being deferred.", "retry_trigger")
	return newReader(func(s *scrape) {
		preempted, infeasible, grantedLate := count()
		addEach(s, preemptions, preempted)
		addEach(s, infeasibleResizes, infeasible)
		addEach(s, lateResizes, grantedLate)
	}, preemptions, infeasibleResizes, lateResizes)
}
