package shutdown

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// ErrResumed is what [Manager.ShutDown] returns if [Manager.Resume] has cut it short.
var ErrResumed = errors.New("the shutdown was cancelled")

var errShuttingDown = errors.New("node is shutting down")

// Pods is the part of pod/store that is used here.
type Pods interface {
	All() iter.Seq[*nodekit.PodSnapshot]
	AllSynced() <-chan struct{}
	Renew(uid types.UID)
}

// Control acts on pods, as lifecycle.Control does.
type Control interface {
	// EndPod waits until the pod is cleaned up or ctx is done. It is repeated after any other error.
	EndPod(ctx context.Context, uid types.UID, t nodekit.Termination) error
	// WakeAll has the pods that were held back try again.
	WakeAll()
}

// Options configure a [Manager]. The zero value works.
type Options struct {
	// Groups may be in any order. The default is 20 s for ordinary pods, and then 10 s for critical ones.
	Groups []Group
	// Flush, if set, returns when the API server has the statuses of the pods and the Node.
	Flush func(ctx context.Context) error
	// OnChange, if set, is called when a shutdown begins or is cancelled. It must not block.
	OnChange func()
	// RootDir, if set, keeps the times of the last shutdown, for the metrics.
	RootDir string
	// Recorder, if set, gets events about the node.
	Recorder nodekit.EventRecorder
}

// Manager shuts a node down. It is a hook and a prometheus.Collector, and safe for concurrent use.
type Manager struct {
	pods     Pods
	control  Control
	opts     Options
	schedule schedule
	events   event.Subject
	// idle holds an element unless pods are being stopped.
	idle chan struct{}

	mu sync.Mutex
	// current is nil unless the node is shutting down.
	current *attempt
	waits   []func(context.Context) error
}

// attempt lasts from the first call of ShutDown until Resume.
type attempt struct {
	resumed context.Context
	resume  context.CancelFunc
	// carriedOut ends when the groups have first had their turns, or with resumed.
	carriedOut context.Context
	finish     context.CancelFunc
	// toRenew are the pods to start again on Resume. It belongs to whoever has taken [Manager.idle].
	toRenew sets.Set[types.UID]
}

func newAttempt() *attempt {
	a := &attempt{toRenew: sets.New[types.UID]()}
	a.resumed, a.resume = context.WithCancel(context.Background())
	a.carriedOut, a.finish = context.WithCancel(a.resumed)
	return a
}

var (
	_ nodekit.Admitter = (*Manager)(nil)
	_ nodekit.Preparer = (*Manager)(nil)
)

// New returns a manager. It needs no goroutine until a shutdown begins.
func New(nodeName string, pods Pods, control Control, opts Options) (*Manager, error) {
	if nodeName == "" || pods == nil || control == nil {
		return nil, errors.New("shutdown: a node name, pods and their control are required")
	}
	schedule, err := newSchedule(opts.Groups)
	if err != nil {
		return nil, fmt.Errorf("shutdown: Options.Groups: %w", err)
	}
	if opts.OnChange == nil {
		opts.OnChange = func() {}
	}
	m := &Manager{pods: pods, control: control, opts: opts, schedule: schedule, events: event.Node(opts.Recorder, nodeName), idle: make(chan struct{}, 1)}
	m.idle <- struct{}{}
	return m, nil
}

// WaitFor adds something for each group to wait for once its pods have ended, such as
// csi.Manager.AwaitUnstaged. The function must return when its context ends.
func (m *Manager) WaitFor(wait func(ctx context.Context) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.waits = append(m.waits, wait)
}

// ShutDown stops the pods, and returns when the machine may go down. If ctx has a deadline
// before the end of the groups' periods, they are shortened to fit.
//
// The error says what was not done in time. Whatever it is, the node stays NotReady and
// starts no pod until [Manager.Resume].
func (m *Manager) ShutDown(ctx context.Context) error {
	return m.carryOut(ctx, m.begin(ctx))
}

// begin closes the node to pods.
func (m *Manager) begin(ctx context.Context) *attempt {
	m.mu.Lock()
	isNew := m.current == nil
	if isNew {
		m.current = newAttempt()
	}
	a := m.current
	m.mu.Unlock()

	if isNew {
		logr.FromContextOrDiscard(ctx).Info("The node is shutting down")
		m.events.Normalf("Shutdown", "Shutdown manager detected shutdown event")
		m.opts.OnChange()
	}
	return a
}

func (m *Manager) carryOut(ctx context.Context, a *attempt) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(a.resumed, cancel)()
	defer a.finish()

	var err error
	select {
	case <-m.idle:
		err = m.stopGroups(ctx, a)
		m.idle <- struct{}{}
	case <-ctx.Done():
		err = ctx.Err()
	}
	if a.resumed.Err() != nil {
		return ErrResumed
	}
	return err
}

// Resume cancels a shutdown, finished or not, and opens the node to pods again. Without a
// shutdown it does nothing.
func (m *Manager) Resume() {
	m.mu.Lock()
	a := m.current
	m.current = nil
	m.mu.Unlock()
	if a == nil {
		return
	}

	a.resume()
	<-m.idle
	for uid := range a.toRenew {
		m.pods.Renew(uid)
	}
	m.idle <- struct{}{}

	m.events.Normalf("Shutdown", "Shutdown manager detected shutdown cancellation")
	m.opts.OnChange()
	m.control.WakeAll()
}

// Drain waits until no pods are being stopped for a shutdown, or ctx ends. Call it before
// the agent stops, since the machine goes down as soon as the agent has exited.
func (m *Manager) Drain(ctx context.Context) {
	m.mu.Lock()
	a := m.current
	m.mu.Unlock()
	if a == nil {
		return
	}
	select {
	case <-a.carriedOut.Done():
	case <-time.After(m.schedule.total()): // A shutdown that is only announced may never be carried out.
	case <-ctx.Done():
	}
}

// ShuttingDown reports whether a shutdown has begun, and has not been cancelled.
func (m *Manager) ShuttingDown() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.current != nil
}

// AmendNode is a heartbeat.Amender. It keeps the Node from being Ready during a shutdown.
func (m *Manager) AmendNode(node *v1.Node) {
	if m.ShuttingDown() {
		node.Status.Conditions = append(node.Status.Conditions, v1.NodeCondition{
			Type: v1.NodeReady, Status: v1.ConditionFalse, Reason: "KubeletNotReady", Message: errShuttingDown.Error(),
		})
	}
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "shutdown" }

// AdmitPod refuses pods during a shutdown. A static pod waits, as nothing would replace it.
func (m *Manager) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	switch {
	case !m.ShuttingDown():
		return nil
	case nodekit.IsStatic(args.Pod):
		return waitForResume()
	default:
		return &nodekit.RefusalError{Reason: "NodeShutdown", Message: "Pod was rejected as the node is shutting down."}
	}
}

// PreparePod keeps an agent that starts during a shutdown from restarting what the last one has stopped.
func (m *Manager) PreparePod(context.Context, nodekit.PodArgs) error {
	if m.ShuttingDown() {
		return waitForResume()
	}
	return nil
}

// waitForResume needs no quick retry, since [Manager.Resume] wakes every pod.
func waitForResume() error {
	return &nodekit.WaitError{Err: errShuttingDown, RetryAfter: time.Minute, Quiet: true}
}
