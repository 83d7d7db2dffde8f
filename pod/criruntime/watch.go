package criruntime

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

const (
	relistWithEvents    = 30 * time.Second
	relistWithoutEvents = time.Second
	// maxRelistAge is the kubelet's limit.
	maxRelistAge = 3 * time.Minute

	// A runtime that takes slowRelist is polled for slowRuntimeDoubt, since its events may be
	// as late. Alerts on the 99th percentile over five minutes need that too: one slow relist
	// would be a tenth of all, where for the kubelet it is one in 300.
	slowRelist       = 10 * time.Second
	slowRuntimeDoubt = 5 * time.Minute
)

// relistResult is how relisting has gone.
type relistResult struct {
	succeeded time.Time // the last time that it did
	err       error     // of the last attempt
}

// Healthy returns nil if the runtime's pods were listed within the last three
// minutes. Attempts that failed do not count. It needs [Runtime.Watch] to be running.
func (r *Runtime) Healthy() error {
	last := r.lastRelist.Load()
	switch {
	case last == nil:
		return errors.New("the runtime's pods have not been listed yet")
	case last.succeeded.IsZero():
		return fmt.Errorf("the runtime's pods have not been listed yet: %w", last.err)
	case time.Since(last.succeeded) > maxRelistAge:
		return errors.Join(fmt.Errorf("the runtime's pods have not been listed for over %s", maxRelistAge), last.err)
	default:
		return nil
	}
}

// Watch implements [lifecycle.Runtime].
func (r *Runtime) Watch(ctx context.Context, report func(lifecycle.Report)) error {
	w := &watcher{runtime: r, report: report, relistNow: make(chan struct{}, 1)}
	var followers sync.WaitGroup
	followers.Go(func() { w.followEvents(ctx) })
	followers.Go(func() { w.followKills(ctx) })
	defer followers.Wait()
	var pollUntil time.Time
	op := nodekit.Operation{Kind: nodekit.OperationRelist, Name: "Poll"}
	for {
		began := time.Now()
		err := observe.Do(ctx, r.opts.Observer, op, w.relist)
		if time.Since(began) >= slowRelist {
			pollUntil = time.Now().Add(slowRuntimeDoubt)
		}
		period := relistWithoutEvents
		op.Name = "Poll"
		if err == nil && w.eventsFlow.Load() && time.Now().After(pollUntil) {
			period = relistWithEvents
			op.Name = "Verify"
		}
		select {
		case <-ctx.Done():
			return nil
		case <-w.relistNow:
		case <-time.After(period):
		}
	}
}

// watcher follows events apart from relisting, so that a slow list delays no exit.
type watcher struct {
	runtime    *Runtime
	relistNow  chan struct{}
	eventsFlow atomic.Bool

	mu     sync.Mutex // serialises reports
	report func(lifecycle.Report)
	listed bool
}

func (w *watcher) followEvents(ctx context.Context) {
	for e := range w.runtime.client.Events(ctx) {
		switch {
		case e.Type == criclient.Created, e.Type == criclient.Started:
			// These follow the agent's own calls, after which the worker looks anyway.
		case e.Type == criclient.Deleted:
			// It had stopped before, which woke the worker. To observe the pod after each of
			// many removals would cost their square.
		case e.PodUID != "":
			w.reportChanged(e.PodUID)
		default:
			if e.Type == criclient.Relist || e.Type == criclient.Interrupted {
				w.eventsFlow.Store(e.Type == criclient.Relist)
			}
			background.Notify(w.relistNow)
		}
	}
}

// followKills has pods observed again once the cause of a kill is settled.
func (w *watcher) followKills(ctx context.Context) {
	r := w.runtime
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.foundUnsettled:
		}
		if background.Sleep(ctx, settleTime) != nil {
			return
		}
		var unsettled []types.UID
		r.mu.Lock()
		for uid, record := range r.observed {
			if record.unsettled {
				unsettled = append(unsettled, uid)
			}
		}
		r.mu.Unlock()
		w.reportChanged(unsettled...)
	}
}

func (w *watcher) reportChanged(uids ...types.UID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.listed && len(uids) > 0 {
		w.report(lifecycle.Report{Changed: uids})
	}
}

// relist reports the pods whose state is not what was last observed.
func (w *watcher) relist(ctx context.Context) error {
	r := w.runtime
	pods, partial, err := r.listPods(ctx)
	result, before := relistResult{succeeded: time.Now(), err: err}, r.lastRelist.Load()
	if err != nil {
		result.succeeded = time.Time{}
		if before != nil {
			result.succeeded = before.succeeded
		}
		if ctx.Err() == nil && (before == nil || before.err == nil) {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not list the runtime's pods")
		}
	}
	r.lastRelist.Store(&result)
	if err != nil {
		return err
	}

	report := lifecycle.Report{Partial: partial, Found: make([]lifecycle.FoundPod, 0, len(pods))}
	r.mu.Lock()
	for uid, pod := range pods {
		report.Found = append(report.Found, pod.FoundPod)
		if record := r.observed[uid]; record == nil || record.fingerprint != pod.fingerprint {
			report.Changed = append(report.Changed, uid)
		}
	}
	for uid, record := range r.observed {
		if pods[uid] == nil && record.fingerprint != 0 {
			report.Changed = append(report.Changed, uid)
		}
	}
	r.mu.Unlock()

	w.mu.Lock()
	defer w.mu.Unlock()
	w.listed = true
	w.report(report)
	return nil
}

type listedPod struct {
	lifecycle.FoundPod
	fingerprint fingerprint
}

// listPods keeps a few words for each pod, however many containers there are.
func (r *Runtime) listPods(ctx context.Context) (pods map[types.UID]*listedPod, partial bool, err error) {
	pods = map[types.UID]*listedPod{}
	add := func(labels map[string]string, id string, state int32) *listedPod {
		uid := types.UID(labels[kubelettypes.KubernetesPodUIDLabel])
		if uid == "" {
			return nil
		}
		if pods[uid] == nil {
			pods[uid] = &listedPod{FoundPod: lifecycle.FoundPod{
				UID: uid, Namespace: labels[kubelettypes.KubernetesPodNamespaceLabel], Name: labels[kubelettypes.KubernetesPodNameLabel],
			}}
		}
		pods[uid].fingerprint.add(id, state)
		return pods[uid]
	}
	for s, err := range r.client.Sandboxes(ctx, nil) {
		if errors.Is(err, criclient.ErrPartialList) {
			partial = true
		} else if err != nil {
			return nil, false, fmt.Errorf("listing sandboxes: %w", err)
		} else if pod := add(s.Labels, s.Id, int32(s.State)); pod != nil {
			pod.Source = nodekit.PodSource(s.Annotations[nodekit.SourceAnnotation])
		}
	}
	for c, err := range r.client.Containers(ctx, nil) {
		switch {
		case errors.Is(err, criclient.ErrPartialList):
			partial = true
		case err != nil:
			return nil, false, fmt.Errorf("listing containers: %w", err)
		default:
			add(c.Labels, c.Id, int32(c.State))
		}
	}
	return pods, partial, nil
}

// fingerprint stands for a set of sandboxes and containers and their states, in any order.
type fingerprint uint64

var fingerprintSeed = maphash.MakeSeed()

func (f *fingerprint) add(id string, state int32) {
	type item struct {
		id    string
		state int32
	}
	*f += fingerprint(maphash.Comparable(fingerprintSeed, item{id, state}))
}
