package oom

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/event"
)

// restTime follows each pass that an alarm has caused, and so bounds what a storm costs.
const restTime = 50 * time.Millisecond

// Pods is the part of pod/store that a [Watcher] reads.
type Pods interface {
	Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func())
	AllSynced() <-chan struct{}
}

// Options configure a [Watcher]. The zero value works, but of a pod's kills it finds only
// those that end a container.
type Options struct {
	// CgroupOfPod returns the path of a pod's cgroup within a hierarchy, or "" if it has
	// none, as the method PodPath of package node/cgroup does.
	CgroupOfPod func(*v1.Pod) string
	// CgroupMount is where the host's cgroups are. Empty means /sys/fs/cgroup.
	CgroupMount string
	// RootDir is the agent's. Without it, kills between two watchers are not reported.
	RootDir string
	// NoKernelLog leaves /dev/kmsg alone, as if it could not be read.
	NoKernelLog bool
}

// A Watcher records an event for each OOM kill in a node's pods.
type Watcher struct {
	source   Pods
	recorder nodekit.EventRecorder
	node     event.Subject
	opts     Options
	openLog  func(wake func()) (kernelLog, error)
	inbox    inbox
	ran      atomic.Bool

	// The rest belongs to Run.
	log     logr.Logger
	cgroups hierarchy
	// At most one of these two is set.
	kernelLog kernelLog
	notifier  notifier

	pods     map[types.UID]*pod
	byCgroup map[string]*pod
	// waiting has the pods for which an event is planned.
	waiting sets.Set[*pod]
	machine machineKills

	// placedPID is the victim that the log has placed, until the log has its kill too.
	placedPID int
	// lastUnplaced is the last time at which the log may have failed to place a kill.
	lastUnplaced time.Time

	// isFirst means that no watcher has left its state, and that pods from before this one
	// may still show up. The first one started at since.
	isFirst bool
	since   time.Time
	// unclaimed has what the last watcher left for pods that have not shown up yet.
	unclaimed map[types.UID]*tally
	unsaved   bool
}

// New returns a watcher for the pods of the named node. It starts nothing.
func New(nodeName string, pods Pods, recorder nodekit.EventRecorder, opts Options) (*Watcher, error) {
	if nodeName == "" || pods == nil || recorder == nil {
		return nil, errors.New("oom: a node name, pods and a recorder are required")
	}
	return &Watcher{
		source:   pods,
		recorder: recorder,
		node:     event.Node(recorder, nodeName),
		opts:     opts,
		openLog:  openKmsg,
		inbox:    inbox{wake: make(chan struct{}, 1)},
		pods:     map[types.UID]*pod{},
		byCgroup: map[string]*pod{},
		waiting:  sets.New[*pod](),
	}, nil
}

// Run watches until ctx ends, and then returns nil. It does without any source that the
// host denies it, and logs that. It can be called once.
func (w *Watcher) Run(ctx context.Context) error {
	if w.ran.Swap(true) {
		return errors.New("oom: Run was called twice")
	}
	w.log = logr.FromContextOrDiscard(ctx).WithName("oom")
	if err := w.load(); err != nil {
		return fmt.Errorf("oom: %w", err)
	}
	defer w.listen()()
	defer w.source.Subscribe(w.inbox.podChanged)()

	synced := w.source.AllSynced()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-w.inbox.wake:
		case <-w.nextEvent():
		case <-synced:
			synced = nil
			w.takeInbox()
			w.unsaved = w.unsaved || w.isFirst || len(w.unclaimed) > 0
			w.unclaimed = nil
			w.isFirst = false
		}
		w.readLog()
		alarmed := w.takeInbox()
		w.reportDue()
		w.save()
		if alarmed {
			_ = background.Sleep(ctx, restTime)
		}
	}
	w.handOver()
	return nil
}

// listen has the kernel wake the watcher, in the best way that it can.
func (w *Watcher) listen() (stop func()) {
	w.cgroups = findHierarchy(cmp.Or(w.opts.CgroupMount, "/sys/fs/cgroup"))
	w.lastUnplaced = time.Now()
	var err error
	if !w.opts.NoKernelLog {
		if w.kernelLog, err = w.openLog(w.inbox.notify); err == nil {
			return w.kernelLog.close
		}
		w.log.Error(err, "Going on without the kernel's log: there will be no SystemOOM, and no names of killed processes")
	}
	if w.notifier, err = newNotifier(w.cgroups, w.inbox.alarm); err == nil {
		return w.notifier.close
	}
	w.log.Error(err, "OOM kills will be found only when their pods change")
	return func() {}
}

// takeInbox reports whether there was an alarm.
func (w *Watcher) takeInbox() bool {
	changes, alarms := w.inbox.take()
	for _, change := range changes {
		if change.current == nil {
			w.remove(change.old.Pod.UID)
		} else {
			w.update(change.current)
		}
	}
	if alarms.Has(everyPod) {
		alarms = sets.KeySet(w.byCgroup)
	}
	for cgroup := range alarms {
		if p := w.byCgroup[cgroup]; p != nil {
			w.readCgroups(p)
		}
	}
	return len(alarms) > 0
}

func (w *Watcher) update(snapshot *nodekit.PodSnapshot) {
	p := w.pods[snapshot.Pod.UID]
	if p == nil {
		p = w.add(snapshot)
	}
	p.snapshot = snapshot
	if w.notifier != nil && p.cgroup != "" {
		if err := w.notifier.watch(p.cgroup); err != nil {
			w.log.Error(err, "A pod's OOM kills will be found only when it changes", "podUID", snapshot.Pod.UID)
		}
	}
	if w.kernelLog == nil {
		w.readCgroups(p) // A new container has been running unwatched.
	}
	w.readStatus(p)
}

func (w *Watcher) add(snapshot *nodekit.PodSnapshot) *pod {
	uid := snapshot.Pod.UID
	p := &pod{tally: cmp.Or(w.unclaimed[uid], &tally{}), snapshot: snapshot}
	delete(w.unclaimed, uid)
	w.pods[uid] = p
	if w.opts.CgroupOfPod != nil {
		if cgroup := w.opts.CgroupOfPod(snapshot.Pod); cgroup != "" {
			p.cgroup = path.Join("/", cgroup)
			w.byCgroup[p.cgroup] = p
		}
	}
	w.readCgroups(p)
	if w.isFirst && p.hasNews() {
		// Nothing tells how old these are, or whether another agent has reported them.
		p.takeNews()
		p.schedule = schedule{}
		w.waiting.Delete(p)
		w.unsaved = true
	}
	return p
}

func (w *Watcher) remove(uid types.UID) {
	p := w.pods[uid]
	w.readLog()
	delete(w.pods, uid)
	if p.hasNews() {
		w.report(p)
	}
	delete(w.byCgroup, p.cgroup)
	if w.notifier != nil {
		w.notifier.forget(p.cgroup)
	}
	if !p.isEmpty() {
		w.unsaved = true
	}
}

// nextEvent returns nil if none is planned.
func (w *Watcher) nextEvent() <-chan time.Time {
	next := w.machine.schedule.due
	for p := range w.waiting {
		if next.IsZero() || p.schedule.due.Before(next) {
			next = p.schedule.due
		}
	}
	if next.IsZero() {
		return nil
	}
	return time.After(time.Until(next))
}

func (w *Watcher) reportDue() {
	now := time.Now()
	if w.machine.schedule.isDue(now) {
		w.machine.report(w.node)
	}
	for p := range w.waiting {
		if !p.schedule.isDue(now) {
			continue
		}
		w.readCgroups(p)
		if p.awaitsStatus() && now.Sub(p.schedule.noticed) < statusWait {
			p.schedule.due = now.Add(gatherTime)
			continue
		}
		w.report(p)
	}
}

func (w *Watcher) report(p *pod) {
	findings := p.takeNews()
	p.schedule.done(time.Now())
	w.waiting.Delete(p)
	w.unsaved = true
	w.save()
	for _, f := range findings {
		event.Container(w.recorder, p.snapshot.Pod, f.container).Warningf(event.ProcessOOMKilled, "%s", p.describe(f))
	}
}

// handOver leaves pods' kills to the next watcher if it can, since the recorder may be stopping too.
func (w *Watcher) handOver() {
	w.machine.report(w.node)
	if w.opts.RootDir != "" {
		w.unsaved = w.unsaved || len(w.waiting) > 0
		w.save()
		return
	}
	for p := range w.waiting {
		w.report(p)
	}
}
