package allocation

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// Control acts on pods. A *lifecycle.Control is one, and documents the methods.
type Control interface {
	Wake(uid types.UID)
	EndPod(ctx context.Context, uid types.UID, t nodekit.Termination) error
}

// PodCgroups sizes the cgroups that hold each pod's containers. The Manager of
// package node/cgroup is one, and documents the methods.
type PodCgroups interface {
	GrowPod(ctx context.Context, pod *v1.Pod, name v1.ResourceName) error
	ShrinkPod(ctx context.Context, pod *v1.Pod, name v1.ResourceName) error
	ContainerMemoryUsage(pod *v1.Pod, id nodekit.ContainerID) (int64, error)
}

// Options configure a [Manager]. With the zero value it admits and preempts, and
// every resize is infeasible.
type Options struct {
	// Containers applies resizes. Without it, there are none. If it is also a
	// [nodekit.SandboxUpdater], it is told each pod's new size.
	Containers nodekit.ContainerUpdater
	// Cgroups may be nil where pods have no cgroups. Nothing then compares a memory
	// limit with the usage.
	Cgroups PodCgroups
	// PinGuaranteed makes the resize of a Guaranteed pod infeasible, as a policy that
	// gives out exclusive CPUs or pins memory needs.
	PinGuaranteed bool
	// RootDir is the agent's directory. Without it, nothing is saved.
	RootDir string
	// Recorder gets the events of resizes and preemptions. It may be nil.
	Recorder nodekit.EventRecorder
}

// Manager keeps the account of a node's resources. It is safe for concurrent use.
type Manager struct {
	node    func() *v1.Node
	control Control
	opts    Options

	handback *handback

	// deciding is held, before mu, to change who is in or what a record says. It guards
	// the ledger, so that the disk holds up no status and no pod that is not resized.
	deciding sync.Mutex
	ledger   ledger

	mu sync.Mutex
	// preemptors wait for their victims to stop, and count against resizes as if they were in.
	pods, preemptors roster
	// used is the sum of both.
	used account
	// resizing has every pod that waits for a grant, and perhaps others.
	resizing map[*entry]bool
	counts   Counts
}

var (
	_ nodekit.Proposer       = (*Manager)(nil)
	_ nodekit.Preemptor      = (*Manager)(nil)
	_ nodekit.Restorer       = (*Manager)(nil)
	_ nodekit.Resizer        = (*Manager)(nil)
	_ nodekit.BeforeStarter  = (*Manager)(nil)
	_ nodekit.StatusAmender  = (*Manager)(nil)
	_ nodekit.Releaser       = (*Manager)(nil)
	_ nodekit.Cleaner        = (*Manager)(nil)
	_ nodekit.LeftoverLister = (*Manager)(nil)
)

// New returns a manager. The function node returns the Node as the agent knows it,
// with a UID once it is registered, and must not block.
func New(node func() *v1.Node, control Control, opts Options) (*Manager, error) {
	if node == nil || control == nil {
		return nil, errors.New("allocation: a node and a control are required")
	}
	used := account{}
	return &Manager{
		node: node, control: control, opts: opts, handback: newHandback(opts.RootDir), ledger: ledger{rootDir: opts.RootDir},
		pods: newRoster(used), preemptors: newRoster(used), used: used, resizing: map[*entry]bool{}, counts: newCounts(),
	}, nil
}

// Run keeps the kubelet's files current until ctx ends, and then returns nil. It fails
// at once if the state file can't be read or is from a later release.
func (m *Manager) Run(ctx context.Context) error {
	m.deciding.Lock()
	err := m.ledger.load(ctx)
	m.deciding.Unlock()
	if err == nil {
		m.handback.run(ctx)
	}
	return err
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "allocation" }

// lockToDecide takes both locks.
func (m *Manager) lockToDecide() (unlock func()) {
	m.deciding.Lock()
	m.mu.Lock()
	return func() {
		m.mu.Unlock()
		m.deciding.Unlock()
	}
}

// commit saves a pod's record and then puts it in force. The caller holds both
// locks, and lets go of mu meanwhile: the pod's desired spec may change.
func (m *Manager) commit(ctx context.Context, e *entry, r record) error {
	uid := e.desired.UID
	r.Generation = e.desired.Generation
	m.mu.Unlock()
	err := m.ledger.put(ctx, uid, r)
	m.mu.Lock()
	if err != nil {
		return err
	}
	m.used.subtract(e.requests)
	e.setRecord(r)
	m.used.add(e.requests)
	m.handback.put(ctx, uid, r)
	return nil
}

// RestorePod implements [nodekit.Restorer]. It counts in a running pod with what it
// had been granted.
func (m *Manager) RestorePod(ctx context.Context, args nodekit.RestoreArgs) {
	defer m.lockToDecide()()
	if err := m.ledger.load(ctx); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Going by the pod's status for its resources")
	}
	pod := args.Pod
	record, saved := m.ledger.records[pod.UID]
	exact := true
	switch {
	case resizeSettled(pod):
		record = recordOfSpec(pod)
	case !saved || !record.holdsFor(pod):
		record, exact = recordOfStatus(pod), false
	}
	if exact && (saved || restartsOnResize(pod)) { // The last agent may have died before it could.
		m.handback.put(ctx, pod.UID, record)
	}
	e := newEntry(pod, record)
	e.pending, e.inProgress = podstatus.Condition(&pod.Status, v1.PodResizePending), podstatus.Condition(&pod.Status, v1.PodResizeInProgress)
	e.frozen = true
	m.pods.put(e)
}

// ReleasePod implements [nodekit.Releaser]. It frees the pod's share, and offers it
// to those that wait.
func (m *Manager) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	defer m.lockToDecide()()
	if e := m.pods.get(args.UID); e != nil {
		delete(m.resizing, e)
		m.pods.remove(args.UID)
		if e.keepsRoom { // A later hook has put off the admission.
			m.preemptors.put(e)
		}
	}
	m.grantDeferred(ctx, afterRemoval)
	return nil
}

// CleanUpPod implements [nodekit.Cleaner]. It drops the pod's record, and gives up the
// room that was kept for a critical pod which never got in.
func (m *Manager) CleanUpPod(ctx context.Context, args nodekit.EndArgs) error {
	m.deciding.Lock()
	defer m.deciding.Unlock()
	// A record that stays is harmless, and is a leftover for the next agent.
	if err := m.ledger.remove(ctx, args.UID); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Could not drop the record of a pod's resources")
	}
	m.handback.remove(ctx, args.UID)

	m.mu.Lock()
	defer m.mu.Unlock()
	if m.preemptors.remove(args.UID) { // ReleasePod can't: it also follows each attempt at admission.
		m.grantDeferred(ctx, afterRemoval)
	}
	return nil
}

// ListLeftovers implements [nodekit.LeftoverLister]. It names the pods in the state file.
func (m *Manager) ListLeftovers(ctx context.Context) ([]types.UID, error) {
	m.deciding.Lock()
	defer m.deciding.Unlock()
	err := m.ledger.load(ctx)
	return slices.Collect(maps.Keys(m.ledger.records)), err
}
