package prober

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// Options configure a [Manager] or a [Check]. All are optional.
type Options struct {
	// Execer runs exec probes. Without one, each is an error.
	Execer nodekit.Execer
	// IgnoreExecTimeouts lets a command outlast timeoutSeconds, as the kubelet's feature
	// gate ExecProbeTimeout=false means to. One that still runs after two minutes is an error.
	IgnoreExecTimeouts bool
	// Dial opens the connections of HTTP, TCP and gRPC probes, for pods that the
	// host's network doesn't reach. It must give up when ctx ends.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// UserAgent is that of HTTP and gRPC probes. The default is "kube-probe/1.34".
	UserAgent string

	// Recorder gets the Unhealthy and ProbeWarning events.
	Recorder nodekit.EventRecorder
	// OnChange says that a probe has changed a pod's verdicts. Calls come one at a
	// time from Run's goroutine, and may use the Manager. While one blocks, probing
	// goes on and changes merge: a call always follows a pod's last change.
	OnChange func(types.UID)
}

// Target is a pod to probe, as it is now.
type Target struct {
	// Pod is known by its UID. It is kept, so don't change it afterwards.
	Pod *v1.Pod
	// State says which containers run. Its first IP is the one to probe. If it has
	// none, a pod on the host's network is probed at its status.hostIP, or else on
	// loopback. Nil means that nothing runs.
	State *nodekit.PodState
	// Published, if not nil, is the status that an earlier agent left. A container
	// that it shows as started or ready, under the same ID, begins so.
	Published *v1.PodStatus
	// Terminating stops the startup and liveness probes. Readiness goes on.
	Terminating bool
}

// Manager schedules probes and keeps their verdicts. It is safe for concurrent use.
type Manager struct {
	opts     Options
	epoch    time.Time // from which slots are counted
	attempts sync.WaitGroup
	wake     chan struct{} // signals that changed is not empty

	// mu guards what follows, and every pod, container and worker within.
	mu      sync.Mutex
	ctx     context.Context // Run's, or nil before it
	pods    map[types.UID]*pod
	slots   slots
	changed map[types.UID]struct{}
}

// New returns a manager that probes nothing until it is run.
func New(opts Options) (*Manager, error) {
	if !httpguts.ValidHeaderFieldValue(opts.UserAgent) {
		return nil, fmt.Errorf("prober: UserAgent %q is not a valid header value", opts.UserAgent)
	}
	return &Manager{
		opts:    opts,
		epoch:   time.Now(),
		wake:    make(chan struct{}, 1),
		pods:    map[types.UID]*pod{},
		slots:   slots{},
		changed: map[types.UID]struct{}{},
	}, nil
}

// Run probes until ctx ends, then cancels the attempts under way and waits for
// them. It can be called once. The verdicts stay readable afterwards.
func (m *Manager) Run(ctx context.Context) error {
	m.mu.Lock()
	if m.ctx != nil {
		m.mu.Unlock()
		return errors.New("prober: Run was called twice")
	}
	m.ctx = ctx
	m.reconcileAll()
	m.mu.Unlock()

	for ctx.Err() == nil {
		select {
		case <-m.wake:
			m.deliver()
		case <-ctx.Done():
		}
	}

	m.mu.Lock()
	m.reconcileAll()
	m.mu.Unlock()
	m.attempts.Wait()
	return nil
}

func (m *Manager) running() bool { return m.ctx != nil && m.ctx.Err() == nil }

func (m *Manager) reconcileAll() {
	now := time.Now()
	for _, p := range m.pods {
		for _, c := range p.containers {
			m.reconcile(c, now)
		}
	}
}

// announce queues a call of OnChange.
func (m *Manager) announce(uid types.UID) {
	if m.opts.OnChange == nil {
		return
	}
	m.changed[uid] = struct{}{}
	background.Notify(m.wake)
}

func (m *Manager) deliver() {
	m.mu.Lock()
	changed := m.changed
	m.changed = map[types.UID]struct{}{}
	m.mu.Unlock()
	for uid := range changed {
		m.opts.OnChange(uid)
	}
}

// Update starts and stops the probes of a pod's app containers and sidecars, to
// match the target. It never waits for a probe, and repeating it is cheap. It may
// be called before Run. What it does to the verdicts is visible when it returns,
// and is not announced through OnChange.
//
// Pods are told apart by their UIDs. So it fails for a pod that has the UID of another,
// as the second of two does if neither has any.
func (m *Manager) Update(target Target) error {
	if target.Pod == nil {
		return errors.New("prober: Target.Pod is nil")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[target.Pod.UID]
	if p != nil && nameOf(p.spec) != nameOf(target.Pod) {
		return fmt.Errorf("prober: pods %s and %s each need a metadata.uid of their own, but both have %q", nameOf(p.spec), nameOf(target.Pod), target.Pod.UID)
	}
	if p == nil {
		p = &pod{containers: map[string]*container{}}
		m.pods[target.Pod.UID] = p
	}
	m.update(p, target, time.Now())
	return nil
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}

// Verdicts returns the verdicts on the newest instance of each of a pod's
// containers. They outlast the instance's exit, until it is replaced. The result
// is shared: don't change it.
func (m *Manager) Verdicts(uid types.UID) nodekit.Verdicts {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[uid]; p != nil {
		return p.verdicts
	}
	return nil
}

// Remove stops a pod's probes and forgets its verdicts.
func (m *Manager) Remove(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[uid]; p != nil {
		for _, c := range p.containers {
			c.stopWorkers()
		}
	}
	delete(m.pods, uid)
	delete(m.changed, uid)
}
