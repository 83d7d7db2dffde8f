package csi

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/event"
)

// volumeID is what a volume is to its driver. Several PersistentVolumes may name one.
type volumeID struct{ driver, handle string }

// uniqueName is the volume's name in the Node's status.
func (id volumeID) uniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName(uniqueNamePrefix + id.driver + "^" + id.handle)
}

type volumeKey struct {
	volumeID
	// blockName is the name in a raw block volume's paths. It is empty for a file system.
	blockName string
}

func (k volumeKey) isBlock() bool { return k.blockName != "" }

// volume is one that the node has or wants. It has a worker for as long as it exists.
type volume struct {
	volumeKey
	stagingPath string
	wake        chan struct{}
	// healthTurn is full while the driver is being asked for the volume's health.
	healthTurn chan struct{}

	// The manager's lock guards these.
	volumeState
	// name is what the paths of its last pod call it, or "" if that is not known.
	name string
	// migrated is that of the last source that a job had.
	migrated bool
	running  action
	// interrupt ends a running action that only waits. It is nil for any other.
	interrupt context.CancelFunc
	// changed is closed and replaced when the state may have changed.
	changed chan struct{}

	// These belong to the worker.

	// publishContext is what the controller said when it attached the volume.
	publishContext map[string]string
	// stagedAs is what was at the staging path when the driver had staged the volume.
	stagedAs presence
	// size is what the volume is known to have on this node.
	size resource.Quantity
}

// job is an action with all that it needs of the state, so that it can run without the lock.
type job struct {
	action
	driver session
	source *source
	// label is the SELinux context to mount with, if any.
	label string
	// before is what was known of the action's effect when it began.
	before certainty
}

// volumeOf returns the volume, which it makes if need be. The caller holds the lock.
func (m *Manager) volumeOf(key volumeKey) *volume {
	if v := m.volumes[key]; v != nil {
		return v
	}
	v := &volume{volumeKey: key, stagingPath: m.paths.staging(key), wake: make(chan struct{}, 1), changed: make(chan struct{})}
	v.staged, v.name = undone, key.blockName
	v.healthTurn = make(chan struct{}, 1)
	m.volumes[key] = v
	m.tasks.Go(func(ctx context.Context) {
		log := logr.FromContextOrDiscard(ctx).WithValues("driver", key.driver, "volume", key.handle)
		m.work(logr.NewContext(ctx, log), v)
	})
	return v
}

// replan has the volume's worker, and those who wait for it, look again. The caller holds the lock.
func (m *Manager) replan(v *volume) {
	m.planHealthChecks(v)
	for _, p := range v.dropFinished() {
		delete(m.pods[p.pod], p.name)
		if len(m.pods[p.pod]) == 0 {
			delete(m.pods, p.pod)
		}
		m.wakePod(p)
	}
	for _, p := range v.publications {
		if p.intent == wanted && p.isUsable() {
			m.wakePod(p)
		}
	}
	if v.interrupt != nil {
		v.interrupt()
	}
	background.Notify(v.wake)
	close(v.changed)
	v.changed = make(chan struct{})
}

func (m *Manager) wakePod(p *publication) {
	if p.wakesPod {
		p.wakesPod = false
		m.opts.Wake(p.pod)
	}
}

// work takes the planner's actions one by one, until the volume is released or ctx ends.
func (m *Manager) work(ctx context.Context, v *volume) {
	for ctx.Err() == nil {
		jobCtx, cancel := context.WithCancel(ctx)
		next, wakeAt := m.beginJob(v, cancel)
		switch next.step {
		case release:
			cancel()
			m.node.Wake()
			return
		case nothing:
			sleep(ctx, v.wake, wakeAt)
		default:
			m.runJob(jobCtx, v, next, wakeAt)
		}
		cancel()
	}
}

// runJob performs a job. One that only waits gives way when a more urgent one is due.
func (m *Manager) runJob(ctx context.Context, v *volume, j job, urgentAt time.Time) {
	if j.step == attach && !urgentAt.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, urgentAt)
		defer cancel()
	}
	logr.FromContextOrDiscard(ctx).V(3).Info("Starting a step", "step", j.step)
	m.endJob(ctx, v, j, m.performObserved(ctx, v, j))
}

// sleep waits for a signal, or until a time that is not zero.
func sleep(ctx context.Context, signal <-chan struct{}, until time.Time) {
	var due <-chan time.Time
	if !until.IsZero() {
		due = time.After(time.Until(until))
	}
	select {
	case <-ctx.Done():
	case <-signal:
	case <-due:
	}
}

func (m *Manager) beginJob(v *volume, cancel context.CancelFunc) (next job, wakeAt time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	next.driver = m.sessionWith(v.driver)
	next.action, wakeAt = plan(&v.volumeState, facts{next.driver.offer(), m.recovered, m.isSuspected(v), time.Now()})
	if next.publication != nil {
		next.source = next.publication.source
	}
	if next.source != nil {
		v.migrated = next.source.migrated
	}
	next.driver.volume, next.driver.migrated = v.name, v.migrated
	next.before = v.begin(next.action, next.driver.offer())
	next.label = v.label
	v.running = next.action
	switch next.step {
	case attach:
		v.interrupt = cancel
	case release:
		delete(m.volumes, v.volumeKey)
		m.replan(v)
	default:
	}
	return next, wakeAt
}

func (m *Manager) perform(ctx context.Context, v *volume, j job) outcome {
	switch j.step {
	case attach:
		return outcome{err: m.awaitAttachment(ctx, v, j)}
	case stage:
		return m.stage(ctx, v, j)
	case publish:
		return m.publish(ctx, v, j)
	case expand:
		return outcome{err: m.expand(ctx, v, j)}
	case unpublish:
		return outcome{err: m.unpublish(ctx, v, j)}
	case unstage:
		return outcome{err: m.unstage(ctx, v, j)}
	default:
		panic("csi: unknown step " + j.step)
	}
}

func (m *Manager) endJob(ctx context.Context, v *volume, j job, o outcome) {
	m.mu.Lock()
	defer m.mu.Unlock()
	v.running, v.interrupt = action{}, nil
	switch now := time.Now(); {
	case o.err == nil:
		v.succeed(j.action, j.driver.offer(), j.before, m.nextRefresh(now))
	case ctx.Err() != nil: // That is no failure of the volume's.
	default:
		if last := v.failureOf(j.action); last.step != j.step || last.err.Error() != o.err.Error() {
			m.report(ctx, j, o.err)
		}
		v.fail(j.action, j.before, o, now)
	}
	m.replan(v)
}

// report tells of a failure, unless a call of Publish or UnpublishPod will.
func (m *Manager) report(ctx context.Context, j job, err error) {
	switch {
	case j.step == unstage:
		event.Node(m.opts.Recorder, m.nodeName).Warningf("FailedUnmountDevice", "%v", err)
	case j.step == expand:
		event.Pod(m.opts.Recorder, j.source.pod).Warningf("VolumeResizeFailed", "%v", err)
	case j.step == publish && j.before == done:
		event.Pod(m.opts.Recorder, j.source.pod).Warningf("FailedMount", "The pod keeps volume %q, which could not be published again: %v", j.source.name, err)
	default:
		return
	}
	logr.FromContextOrDiscard(ctx).Error(err, "A step failed, and will be tried again", "step", j.step)
}
