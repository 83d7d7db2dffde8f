package status

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstore"
)

const (
	defaultWriteTimeout = 7 * time.Second
	// maxRequests keeps a crowd of pods from spending their timeouts in the client's rate
	// limiter, and then retrying. At the kubelet's 50 a second, so many take 2.6 s.
	maxRequests = 128
)

// Store is the part of package pod/store that a [Manager] uses.
type Store interface {
	Get(uid types.UID) *nodekit.PodSnapshot
	SetStatus(uid types.UID, status *v1.PodStatus)
	Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func())
}

// Options are the optional settings of a [Manager].
type Options struct {
	// Store holds the pods, their API copies and their statuses. If nil, the
	// manager keeps its own, which Observe and Forget feed.
	Store Store
	// ConditionTypes are conditions that this node writes besides the kubelet's.
	// Any other in a status belongs to someone else, and is not written.
	ConditionTypes []v1.PodConditionType
	// WriteTimeout limits a request. If that is not enough, later ones get more, up to 35 s.
	// The default is 7 s.
	WriteTimeout time.Duration
	// OnWrite, if set, is told of each status that is written: how long it had been due,
	// with its wait for a turn and all retries. It must not block.
	OnWrite func(delay time.Duration)
}

// Manager keeps the API server's copy of each pod's status equal to the node's.
// It is safe for concurrent use.
type Manager struct {
	pods corev1.PodsGetter
	opts Options
	// private is Options.Store if that is the manager's own, or else nil.
	private *podstore.Store

	// turns has an element for each writer that may make a request.
	turns chan struct{}

	// setting makes a read of the store and the write that follows from it one step.
	setting sync.Mutex
	// observed has the last copy that Observe was given of each name. It is guarded by setting.
	observed map[types.NamespacedName]*v1.Pod

	mu      sync.Mutex
	writers map[types.UID]*writer
	// finished maps a pod to the life for which Finish was called.
	finished map[types.UID]uint64
	// owned has the conditions that OwnCondition has named for each pod.
	owned map[types.UID][]v1.PodConditionType
	// active counts the writers that have work, and idle is closed while none has.
	active int
	idle   chan struct{}
	// start runs a writer. It is nil unless Run is running.
	start func(*writer)
}

// New returns a manager that writes through pods, such as a clientset's
// CoreV1(). If pods is nil, statuses go only to the store.
func New(pods corev1.PodsGetter, opts Options) (*Manager, error) {
	if opts.WriteTimeout < 0 {
		return nil, errors.New("status: Options.WriteTimeout must not be negative")
	}
	m := &Manager{pods: pods, opts: opts, writers: map[types.UID]*writer{}, finished: map[types.UID]uint64{}}
	m.owned = map[types.UID][]v1.PodConditionType{}
	m.opts.WriteTimeout = cmp.Or(opts.WriteTimeout, defaultWriteTimeout)
	m.turns = make(chan struct{}, maxRequests)
	if opts.Store == nil {
		m.private, m.observed = podstore.New(), map[types.NamespacedName]*v1.Pod{}
		m.opts.Store = m.private
	}
	return m, nil
}

// Run writes statuses, those set before it too, until ctx is cancelled.
func (m *Manager) Run(ctx context.Context) error {
	if m.pods == nil {
		<-ctx.Done()
		return nil
	}
	var writers sync.WaitGroup
	m.mu.Lock()
	if m.start != nil {
		m.mu.Unlock()
		return errors.New("the status manager is running already")
	}
	m.start = func(w *writer) { writers.Go(func() { w.run(ctx) }) }
	m.mu.Unlock()

	unsubscribe := m.opts.Store.Subscribe(func(old, current *nodekit.PodSnapshot) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if current == nil {
			delete(m.finished, old.Pod.UID)
			delete(m.owned, old.Pod.UID)
		}
		m.wake(cmp.Or(current, old).Pod.UID)
	})
	<-ctx.Done()
	unsubscribe()

	m.mu.Lock()
	m.start = nil
	m.mu.Unlock()
	writers.Wait()
	return nil
}

// SetStatus makes status the pod's newest. The pod is the node's own, never a mirror.
// It does no I/O: when it returns the store has the status, and a write follows.
// The caller may go on changing both arguments.
//
// The manager sets the start time once, moves a condition's transition time only
// with its status, and fills in either if it is missing. A pod that
// [Options.Store] doesn't have is ignored.
func (m *Manager) SetStatus(pod *v1.Pod, status *v1.PodStatus) {
	m.setting.Lock()
	defer m.setting.Unlock()
	store := m.opts.Store
	if m.private != nil && store.Get(pod.UID) == nil {
		m.private.Put(sourceOf(pod), pod.DeepCopy())
	}
	snapshot := store.Get(pod.UID)
	if snapshot == nil {
		return
	}
	next := editable(status)
	previous := snapshot.Status
	if previous != nil {
		keepEnd(next, previous)
	} else if snapshot.APICopy != nil {
		previous = &snapshot.APICopy.Status
	}
	unreadyIfEnded(next)
	if previous != nil {
		keepTimes(next, previous)
	}
	fillTimes(next, time.Now())
	if !equality.Semantic.DeepEqual(next, snapshot.Status) {
		store.SetStatus(pod.UID, next.DeepCopy())
	}
}

// Status returns the newest status that was set for a pod, or nil. It is read-only.
func (m *Manager) Status(uid types.UID) *v1.PodStatus {
	if snapshot := m.opts.Store.Get(uid); snapshot != nil {
		return snapshot.Status
	}
	return nil
}

// Finish says that nothing of a pod is left on the node. Once its terminal status
// is written and it has a deletion timestamp, now or later, the manager removes
// it from the API server. That never happens to a static pod's mirror.
func (m *Manager) Finish(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if snapshot := m.opts.Store.Get(uid); snapshot != nil && m.pods != nil {
		m.finished[uid] = snapshot.Life
		m.wake(uid)
	}
}

// wake has the pod's writer look at the store again. The caller holds m.mu.
func (m *Manager) wake(uid types.UID) {
	if m.start == nil {
		return
	}
	w := m.writers[uid]
	if w == nil {
		w = &writer{manager: m, uid: uid}
		m.writers[uid] = w
	}
	if !w.woken {
		w.wokenAt = time.Now()
	}
	w.woken = true
	if !w.active {
		w.active = true
		w.wait = nodekit.Wait{Since: time.Now()}
		if m.active++; m.active == 1 {
			m.idle = make(chan struct{})
		}
		m.start(w)
	}
}

// Flush waits until every status that has been set is written, or ctx ends. It is for
// an agent that is about to stop, and needs [Manager.Run] to be running.
func (m *Manager) Flush(ctx context.Context) error {
	m.mu.Lock()
	active, idle := m.active, m.idle
	m.mu.Unlock()
	if active == 0 {
		return nil
	}
	select {
	case <-idle:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// OwnCondition adds to [Options.ConditionTypes] for one pod. Call it before SetStatus.
func (m *Manager) OwnCondition(uid types.UID, condition v1.PodConditionType) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pods != nil && !slices.Contains(m.owned[uid], condition) {
		m.owned[uid] = append(slices.Clip(m.owned[uid]), condition)
	}
}

// adoptTimes gives a static pod's status the times that its mirror shows. They
// are from before the agent restarted, and the node had no way to know them.
func (m *Manager) adoptTimes(uid types.UID) {
	m.setting.Lock()
	defer m.setting.Unlock()
	snapshot := m.opts.Store.Get(uid)
	if snapshot == nil || snapshot.Status == nil || snapshot.APICopy == nil {
		return
	}
	next := editable(snapshot.Status)
	keepTimes(next, &snapshot.APICopy.Status)
	if !equality.Semantic.DeepEqual(next, snapshot.Status) {
		m.opts.Store.SetStatus(uid, next)
	}
}

// ownership returns a test of whether the node is the one to write a condition of a pod.
func (m *Manager) ownership(uid types.UID) func(*v1.PodCondition) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	extra := slices.Concat(m.opts.ConditionTypes, m.owned[uid])
	return func(condition *v1.PodCondition) bool {
		if condition.Type == v1.DisruptionTarget && condition.Reason == v1.PodReasonTerminationByKubelet {
			return true
		}
		return nodeOwns(condition.Type) || slices.Contains(extra, condition.Type)
	}
}
