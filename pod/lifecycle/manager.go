package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/methods"
	"github.com/nodekit/nodekit/internal/wallclock"
	"github.com/nodekit/nodekit/prober"
)

// Store holds the pods to run. A *store.Store is one, and documents the methods.
type Store interface {
	Get(uid types.UID) *nodekit.PodSnapshot
	Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func())
	MayStart(source nodekit.PodSource) <-chan struct{}
	Synced(source nodekit.PodSource) <-chan struct{}
	MayCleanUp(source nodekit.PodSource) <-chan struct{}
	Forget(uid types.UID)
}

// StatusWriter publishes statuses. A *status.Manager is one.
type StatusWriter interface {
	// SetStatus is called when a pod's status has changed. It must not block.
	SetStatus(pod *v1.Pod, status *v1.PodStatus)
	// Finish says that the pod has been cleaned up, so its deletion may complete.
	Finish(uid types.UID)
}

// ConditionOwner is a [StatusWriter] that writes only the conditions that it knows to be
// the node's. A *status.Manager is one. It is told of those that hooks set.
type ConditionOwner interface {
	OwnCondition(uid types.UID, condition v1.PodConditionType)
}

// Prober runs probes. A *prober.Manager is one, and documents the methods. It
// must call [Control.Sync] or [Control.Wake] when a verdict changes.
type Prober interface {
	Update(target prober.Target) error
	Verdicts(uid types.UID) nodekit.Verdicts
	Remove(uid types.UID)
}

// Options configure a [Manager]. The zero value works.
type Options struct {
	// Hooks take part in each pod's life, in this order.
	Hooks []nodekit.Hook
	// Control is the handle that the other parts were given, if any.
	Control *Control
	// Prober runs the probes. Without one, a container with a startup or readiness
	// probe never turns ready.
	Prober Prober
	// Recorder gets the pods' events.
	Recorder nodekit.EventRecorder
	// Observer sees every step, and every call of a hook.
	Observer nodekit.Observer

	// HostIPs returns the node's addresses, the primary first. It must not block.
	HostIPs func() []netip.Addr
	// NetworkReady says why pods can't have a network of their own yet, or nil.
	// It must not block.
	NetworkReady func() error

	CrashBackOff CrashBackOff
	// ComesBack, if set, reports whether the next agent is to run a pod that this one fails
	// for that reason, unless its source shows it as ended by then. It must not block.
	ComesBack func(pod *v1.Pod, reason string) bool

	// RootDir holds the pods' checkpoints, under nodekit/pods. If it is empty, they
	// last only as long as the manager.
	RootDir string
}

// CrashBackOff spaces out the restarts of a container. The first is immediate,
// the second waits Initial, and the wait then doubles up to Max. It starts afresh
// after an instance has run for ten minutes, and when the image changes.
type CrashBackOff struct {
	Initial time.Duration // 10 s if zero
	Max     time.Duration // 5 min if zero
}

// Manager runs the pods of a store on a runtime.
type Manager struct {
	store    Store
	runtime  Runtime
	statuses StatusWriter
	opts     Options
	hooks    hooks

	admission   admission
	dispatcher  dispatcher
	goroutines  sync.WaitGroup
	checkpoints checkpointDir
	finished    finishedJobs
	shutdown    shutdown
}

// New returns a manager. Nothing happens until [Manager.Run].
//
// It returns an error if a hook or the runtime seems meant to have an optional method
// that would never be called: one that is misspelt, has the wrong signature, or is
// hidden by a wrapper.
func New(store Store, runtime Runtime, statuses StatusWriter, opts Options) (*Manager, error) {
	if store == nil || runtime == nil || statuses == nil {
		return nil, errors.New("lifecycle: a store, a runtime and a status writer are required")
	}
	if opts.CrashBackOff.Initial < 0 || opts.CrashBackOff.Max < 0 {
		return nil, errors.New("lifecycle: Options.CrashBackOff must not be negative")
	}
	if err := methods.Check(runtime, methods.Of[nodekit.Execer]()); err != nil {
		return nil, fmt.Errorf("lifecycle: the runtime: %w", err)
	}
	if err := methods.Check(statuses, methods.Of[ConditionOwner]()); err != nil {
		return nil, fmt.Errorf("lifecycle: the status writer: %w", err)
	}
	hooks, err := sortHooks(opts.Hooks, opts.Observer)
	if err != nil {
		return nil, fmt.Errorf("lifecycle: %w", err)
	}
	opts.CrashBackOff.Initial = cmp.Or(opts.CrashBackOff.Initial, 10*time.Second)
	opts.CrashBackOff.Max = cmp.Or(opts.CrashBackOff.Max, 5*time.Minute)
	opts.Control = cmp.Or(opts.Control, new(Control))
	if opts.Prober == nil {
		opts.Prober = noProber{}
	}
	if opts.HostIPs == nil {
		opts.HostIPs = func() []netip.Addr { return nil }
	}
	if opts.NetworkReady == nil {
		opts.NetworkReady = func() error { return nil }
	}
	m := &Manager{store: store, runtime: runtime, statuses: statuses, opts: opts, hooks: hooks}
	if opts.RootDir != "" {
		m.checkpoints.path = filepath.Join(opts.RootDir, "nodekit", "pods")
		m.finished.path = filepath.Join(opts.RootDir, "nodekit", "finished.jsonl")
	}
	m.admission.init(store, &m.hooks, opts.Control.Wake)
	m.dispatcher.init(m)
	opts.Control.manager.Store(m)
	return m, nil
}

// Run runs pods until ctx ends, and then returns nil and leaves them running. It first
// gives the runtime up to a minute to finish starting containers; see [Manager.Drain].
//
// It ends early only with an error of [Runtime.Watch], or if a checkpoint is
// unreadable or from a later release. Call it once.
func (m *Manager) Run(ctx context.Context) error {
	if err := errors.Join(m.checkpoints.load(logr.FromContextOrDiscard(ctx)), m.finished.load()); err != nil {
		return fmt.Errorf("reading the pods' checkpoints: %w", err)
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	m.shutdown.running = ctx
	defer m.store.Subscribe(m.podChanged)()
	var failure error
	m.goroutines.Go(func() {
		if err := m.runtime.Watch(ctx, m.runtimeChanged); err != nil && ctx.Err() == nil {
			failure = fmt.Errorf("watching the runtime: %w", err)
			stop()
		}
	})
	m.goroutines.Go(func() { m.dispatcher.findLeftovers(ctx) })
	// Active deadlines are the wall clock's.
	m.goroutines.Go(func() { wallclock.OnJump(ctx, func() { m.opts.Control.tellAll((*inbox).podChanged) }) })
	m.dispatcher.run(ctx)
	m.goroutines.Wait()
	return failure
}

// finishedCheckpoint returns nil unless the pod has run here before, and been removed.
// Only the API server's pods are never meant to come back.
func (m *Manager) finishedCheckpoint(uid types.UID, source nodekit.PodSource) *checkpoint {
	if source != nodekit.SourceAPI {
		return nil
	}
	return m.finished.get(uid)
}

func (m *Manager) podChanged(old, current *nodekit.PodSnapshot) {
	switch {
	case current == nil:
		// Its worker had the store forget it.
	case old == nil:
		m.dispatcher.addPod(current.Pod.UID)
	case old.Pod != current.Pod || old.Removed != current.Removed:
		if w := m.opts.Control.worker(current.Pod.UID); w != nil {
			w.inbox.podChanged()
		}
	}
}

func (m *Manager) runtimeChanged(report Report) {
	if report.Partial {
		m.opts.Control.tellAll((*inbox).runtimeChanged)
	}
	for _, uid := range report.Changed {
		if w := m.opts.Control.worker(uid); w != nil {
			w.inbox.runtimeChanged()
		}
	}
	m.dispatcher.addReport(report)
}

type noProber struct{}

func (noProber) Update(prober.Target) error          { return nil }
func (noProber) Verdicts(types.UID) nodekit.Verdicts { return nil }
func (noProber) Remove(types.UID)                    {}
