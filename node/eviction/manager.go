package eviction

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
)

// Pods is the part of pod/store that is read here.
type Pods interface {
	All() iter.Seq[*nodekit.PodSnapshot]
}

// Stats measures a node, as stats.Provider does. Calls are concurrent. Figures
// must be fresh, not cached. Those that can't be had are nil, and the rest are used
// even if there is an error.
type Stats interface {
	// NodeUsage returns Memory, Rlimit and the system container "pods". It must be quick.
	NodeUsage() (statsapi.NodeStats, error)
	// PodUsage returns Memory and ProcessStats. It must be quick.
	PodUsage(pod *v1.Pod) (statsapi.PodStats, error)
	// NodeStorage returns Fs, and the Runtime's ImageFs and ContainerFs.
	NodeStorage(ctx context.Context) (statsapi.NodeStats, error)
	// PodStorage returns EphemeralStorage, VolumeStats, and each container's Rootfs and
	// Logs. Instances that have exited count too.
	PodStorage(ctx context.Context, pod *v1.Pod) (statsapi.PodStats, error)
}

// Ender ends pods, as lifecycle.Control does.
type Ender interface {
	// EndPod waits until the pod is cleaned up or ctx is done; the pod ends in either
	// case. A second call for a pod may shorten its grace.
	EndPod(ctx context.Context, uid types.UID, t nodekit.Termination) error
}

// Options configure a [Manager]. With the zero value it enforces only storage limits.
type Options struct {
	Thresholds []Threshold
	// MaxPodGracePeriod is the most time that a pod gets to stop when a soft
	// threshold evicts it. Negative leaves that to the pod. Zero means a second, which
	// is what any other eviction allows.
	MaxPodGracePeriod time.Duration
	// TransitionPeriod is how long pressure outlasts its cause. Zero means 5 minutes.
	TransitionPeriod time.Duration
	// Interval is how often the node is measured. Zero means 10 seconds.
	Interval time.Duration
	// IgnoreStorageLimits lets pods exceed their limits on local storage.
	IgnoreStorageLimits bool

	// Notifier, if set, reports a shortage of memory between measurements.
	Notifier MemoryNotifier
	// Containers, if set, removes dead containers when disk is short.
	Containers DeadContainers
	// RemoveImages, if set, is called next, as image.Manager.ReclaimUnused can be.
	RemoveImages func(context.Context) (freed uint64, err error)

	// OnPressure, if set, is called when a condition that has thresholds is first known,
	// which clears one that the Node had before a restart, and whenever it changes.
	// It must not block, and calls for different conditions may overlap.
	OnPressure func(condition v1.NodeConditionType, under bool)
	// Recorder, if set, gets events about pods, and about the node.
	Recorder nodekit.EventRecorder
}

// Manager evicts pods. It is a [nodekit.Admitter] and a [prometheus.Collector], and
// safe for concurrent use.
type Manager struct {
	nodeName  string
	pods      Pods
	stats     Stats
	ender     Ender
	opts      Options
	evictions *prometheus.CounterVec
	statsAge  *prometheus.HistogramVec

	// The kernel's figures come at once and the disk's may take minutes, so each
	// has a goroutine of its own.
	kernel, disk *monitor
	running      sync.WaitGroup

	mu       sync.Mutex
	pressure map[v1.NodeConditionType]bool
	// evicted has the greatest urgency with which each pod was told to end.
	evicted map[types.UID]urgency
	// awaited counts the evictions that are under way, and finished those that are over.
	awaited  [memoryUrgency + 1]int
	finished uint64
}

// New returns a manager that does nothing until [Manager.Run].
func New(nodeName string, pods Pods, stats Stats, ender Ender, opts Options) (*Manager, error) {
	switch {
	case nodeName == "" || pods == nil || stats == nil || ender == nil:
		return nil, errors.New("eviction: a node name, pods, stats and an ender are required")
	case opts.TransitionPeriod < 0 || opts.Interval < 0:
		return nil, errors.New("eviction: TransitionPeriod or Interval is negative")
	}
	opts.TransitionPeriod = cmp.Or(opts.TransitionPeriod, 5*time.Minute)
	opts.Interval = cmp.Or(opts.Interval, 10*time.Second)
	m := &Manager{
		nodeName: nodeName, pods: pods, stats: stats, ender: ender, opts: opts, kernel: newMonitor(), disk: newMonitor(),
		pressure: map[v1.NodeConditionType]bool{}, evicted: map[types.UID]urgency{},
		evictions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kubelet_evictions", Help: "Pods evicted, by the signal or limit that caused it.",
		}, []string{"eviction_signal"}),
		statsAge: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_eviction_stats_age_seconds", Help: "From reading that a threshold is crossed to evicting a pod for it.",
		}, []string{"eviction_signal"}),
	}
	for _, t := range opts.Thresholds {
		if err := t.validate(); err != nil {
			return nil, fmt.Errorf("eviction: %w", err)
		}
		monitor := m.monitorOf(t.Signal)
		monitor.alarms = append(monitor.alarms, alarm{Threshold: t})
	}
	return m, nil
}

func (m *Manager) monitorOf(signal Signal) *monitor {
	if signal.condition() == v1.NodeDiskPressure {
		return m.disk
	}
	return m.kernel
}

// Run watches the node until ctx is cancelled, and then returns nil. Figures that
// can't be read are logged, and evict nothing. It must be called only once.
func (m *Manager) Run(ctx context.Context) error {
	if len(m.kernel.alarms) > 0 {
		m.running.Go(func() { m.watchKernel(ctx) })
	}
	m.watchDisk(ctx)
	m.running.Wait()
	return nil
}

// HookName implements [nodekit.Hook].
func (m *Manager) HookName() string { return "eviction" }

// AdmitPod implements [nodekit.Admitter]. It refuses, with the reason Evicted, a pod
// that would add to the node's pressure.
func (m *Manager) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	m.mu.Lock()
	conditions := slices.Sorted(maps.Keys(m.pressure))
	m.mu.Unlock()
	if admits(args.Pod, conditions) {
		return nil
	}
	return &nodekit.RefusalError{Reason: evictedReason, Message: fmt.Sprintf("The node had condition: %v.", conditions)}
}

func admits(pod *v1.Pod, conditions []v1.NodeConditionType) bool {
	switch {
	case len(conditions) == 0 || nodekit.IsCritical(pod):
		return true
	case !slices.Equal(conditions, []v1.NodeConditionType{v1.NodeMemoryPressure}):
		return false
	}
	return nodekit.QOSClass(pod) != v1.PodQOSBestEffort || slices.ContainsFunc(pod.Spec.Tolerations, toleratesMemoryPressure)
}

func toleratesMemoryPressure(t v1.Toleration) bool {
	return (t.Key == "" || t.Key == v1.TaintNodeMemoryPressure) && (t.Effect == "" || t.Effect == v1.TaintEffectNoSchedule) &&
		(t.Operator == v1.TolerationOpExists || t.Value == "")
}

// Describe implements [prometheus.Collector].
func (m *Manager) Describe(descs chan<- *prometheus.Desc) {
	m.evictions.Describe(descs)
	m.statsAge.Describe(descs)
}

// Collect implements [prometheus.Collector], with kubelet_evictions and kubelet_eviction_stats_age_seconds.
func (m *Manager) Collect(metrics chan<- prometheus.Metric) {
	m.evictions.Collect(metrics)
	m.statsAge.Collect(metrics)
}
